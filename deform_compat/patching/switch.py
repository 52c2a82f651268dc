"""``patch``, ``unpatch``, ``patched`` and ``is_patched``, and the auto-patch. It imports no torch.

Each sets a scope's settings, and ``_reconcile`` then makes the process agree with the last scope.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

from deform_compat.extensions import builds, finder
from deform_compat.names import BACKENDS, FLAGS, OUTLAST, foreign
from deform_compat.patching import rescue
from deform_compat.process.import_hook import when_imported, whenever_matched
from deform_compat.process.locks import Lock
from deform_compat.rebinding import watch
from deform_compat.settings import demands, environment, marker, state
from deform_compat.settings.state import Scope, Settings

_UNSET: Any = ...
_lock = Lock()
_undo: dict[object, Callable[[], object]] = {}  # for each part that is on


def patch(
    *,
    fast: bool = _UNSET,
    backend: str | None = _UNSET,
    verify: bool = _UNSET,
    extensions: bool = _UNSET,
    report: bool = _UNSET,
    strict: bool = _UNSET,
) -> None:
    """Routes torchvision's deformable convolution by device. A later call replaces the settings.

    One that is not given comes from ``deform-compat run``, ``DEFORM_COMPAT`` or ``enable``.

    Args:
        fast: take the fastest back end, for other packages' deformable attention too. Without it,
            what torchvision computes rightly stays bit for bit.
        backend: force one back end. A call that it declines raises, with the reasons.
        verify: compare the first call of each shape with the float64 reference.
        extensions: supply the compiled extensions of mmcv, DCNv2, DCNv3, DCNv4, Deformable-DETR
            and others, where they are missing or refuse the device.
        report: print a table of the calls and their times to stderr, when the process ends.
        strict: fail the process as it ends, if no deformable call has reached us.
    """
    wanted, switched_off = _prepared(locals())
    with _lock:
        if len(state.scopes) == 1:
            demands.withdraw(switched_off)
        _start(state.scopes[-1], wanted, switched_off)


def unpatch() -> None:
    """Restores all that was replaced, or calls off an auto-patch that is still waiting."""
    with _lock:
        state.scopes[-1].switched_off = frozenset(FLAGS)
        _stop()


def is_patched() -> bool:
    """True too while an auto-patch waits for torchvision to be imported."""
    return state.scopes[-1].settings is not None


@contextmanager
def patched(
    *,
    fast: bool = _UNSET,
    backend: str | None = _UNSET,
    verify: bool = _UNSET,
    extensions: bool = _UNSET,
    report: bool = _UNSET,
    strict: bool = _UNSET,
) -> Iterator[None]:
    """``patch()`` for the length of a block, in all threads.

    Blocks may nest or overlap. The one that began last is in force, until none is left.
    """
    wanted, switched_off = _prepared(locals())
    scope = Scope()
    try:
        with _lock:
            if not is_patched():
                state.scopes[-1].counted_before = dict(state.counts)
            state.scopes.append(scope)
            _start(scope, wanted, switched_off)
        yield
    finally:
        with _lock:
            state.scopes[:] = [other for other in state.scopes if other is not scope]
            _reconcile()


def patch_on_import(wanted: Settings) -> None:
    """The auto-patch. It leaves alone a patch that is in place or already waiting.

    The settings take effect at once, and the rest when the program imports torchvision.
    """
    _arm_the_exit(wanted, given={})
    with _lock:
        if not is_patched():
            state.scopes[-1].settings = wanted
            state.scopes[-1].switched_off = frozenset()
            _reconcile(wait=True)


def _prepared(arguments: dict[str, Any]) -> tuple[Settings, frozenset[str]]:
    """The settings, and the flags among them that the caller passed as false."""
    given = {name: value for name, value in arguments.items() if value is not _UNSET}
    if given.get("backend") not in (None, *BACKENDS):
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}; got {given['backend']!r}")
    # Outside the lock: another thread may be in the same import, on its way to the auto-patch.
    rescue.import_torchvision()
    import deform_compat.core.private  # noqa: F401 - it raises for a torch that we cannot work with

    words = environment.asked_for(marker.find())
    given.update({name: bool(value) for name, value in given.items() if name != "backend"})
    wanted = Settings(**vars((words and words.settings) or state.DEFAULTS) | given)
    _arm_the_exit(wanted, given)
    return wanted, frozenset(flag for flag in FLAGS if given.get(flag) is False)


def _arm_the_exit(wanted: Settings, given: dict[str, Any]) -> None:
    demands.note(wanted, given)
    if wanted.verify or wanted.strict:
        import_module("deform_compat.report.verdict").arm(wanted.strict)
    if wanted.report:
        import_module("deform_compat.report.process").arm()


def _start(scope: Scope, wanted: Settings, switched_off: frozenset[str]) -> None:
    scope.settings = wanted
    scope.switched_off = switched_off
    scope.counted_before = dict(state.counts)
    state.dealt_with.clear()
    _reconcile()


def _stop() -> None:
    state.scopes[-1].settings = None
    _reconcile()


def _is_reporting() -> bool:
    """A library's block that says nothing of the report must not hide its calls from it."""
    for scope in reversed(state.scopes):
        if "report" in scope.switched_off:
            return False
        if scope.settings is not None and scope.settings.report:
            return True
    return False


def _reconcile(wait: bool = False) -> None:
    wanted = state.scopes[-1].settings
    state.settings = wanted or state.DEFAULTS
    state.reporting = _is_reporting()
    if wanted is not None and (state.reporting or wanted.strict):
        state.reported = wanted
    try:
        _turn(finder.arm, on=state.settings.extensions)
        _turn(builds.arm, on=state.settings.extensions)
        _turn(watch.arm_reader, on=state.settings.extensions or state.settings.fast)
        _turn(watch.arm_for_extensions, on=state.settings.extensions)
        _turn(watch.arm_for_fast, on=state.settings.fast)
        watch.look_at_the_script()
        _turn(_outlast_rivals, on=wanted is not None)
        _turn(_wait_for_torchvision, on=wait)
        if not wait:
            _turn(_install, on=wanted is not None)
        _take_place()
    except BaseException:
        if wanted is not None and not state.installed:  # is_patched() must not say otherwise
            _stop()  # unlike unpatch(), this leaves strict to fail the process
        raise


def _turn(part: Callable[[], Callable[[], object]], on: bool) -> None:
    """``part`` switches itself on, and returns its undo."""
    if on and part not in _undo:
        _undo[part] = part()
    elif not on and part in _undo:
        _undo.pop(part)()


def _take_place(for_good: bool = False) -> None:
    if state.installed:
        from deform_compat.patching.function_swap import take_place

        take_place(for_good)
    elif swap := sys.modules.get("deform_compat.patching.function_swap"):
        swap.give_back()  # also after a mock has put our function back


def _outlast_rivals() -> Callable[[], object]:
    """Their import swaps the same function, perhaps after importing torchvision itself."""
    rivals = [row.module for row in foreign(OUTLAST)]
    return whenever_matched(rivals.__contains__, lambda _: _take_place(for_good=True))


def _wait_for_torchvision() -> Callable[[], object]:
    def complete() -> None:
        with _lock:
            _reconcile()

    cancels = ExitStack()
    # torchvision imports torch first, so this is early enough for the rescue.
    cancels.callback(when_imported("torch", lambda: cancels.callback(rescue.watch())))
    cancels.callback(when_imported("torchvision", complete))
    return cancels.close


def _install() -> Callable[[], object]:
    from deform_compat.dispatch import flops
    from deform_compat.export import hooks
    from deform_compat.patching import operator_kernels

    with ExitStack() as undo:  # a failure half way leaves nothing behind
        operator_kernels.register()
        rescue.let_deform_conv_through(undo)
        flops.count_torchvisions(undo)
        hooks.install(undo)
        state.installed = True
        undo.callback(setattr, state, "installed", False)
        return undo.pop_all().close
