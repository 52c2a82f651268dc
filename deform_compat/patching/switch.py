"""``patch``, ``patched``, ``unpatch`` and ``is_patched``, and the auto-patch. It imports no torch.

The process has one scope of settings, and each open ``patched()`` block adds another. A function
here changes a scope, and ``_reconcile`` then makes the process agree with the last one.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from deform_compat.names import AUTO, BACKENDS, FLAGS
from deform_compat.patching import attachments, rescue, workers
from deform_compat.process.locks import Lock
from deform_compat.settings import demands, environment, marker, state
from deform_compat.settings.state import Scope, Settings

if TYPE_CHECKING:
    import torch


class _LeftOut:
    """Each setting's default. False and None would not do, as they overrule the environment."""

    def __repr__(self) -> str:
        return "<from the environment, or off>"


_LEFT_OUT = _LeftOut()
_lock = Lock()


def patch(
    *,
    fast: bool | _LeftOut = _LEFT_OUT,
    backend: str | _LeftOut | None = _LEFT_OUT,
    verify: bool | _LeftOut = _LEFT_OUT,
    extensions: bool | _LeftOut = _LEFT_OUT,
    report: bool | _LeftOut = _LEFT_OUT,
    strict: bool | _LeftOut = _LEFT_OUT,
    cuda_as: str | torch.device | _LeftOut | None = _LEFT_OUT,
) -> None:
    """Makes torchvision's deformable convolution work on any device, in all threads.

    With no settings, what torchvision computes rightly stays the same bit for bit. What it gets
    wrong, refuses or crashes on works, or gets a clear error. The patch also reaches the layers,
    imported names and captured graphs that exist already. It imports torchvision.

    A later call replaces the settings, and starts ``stats()`` from zero. A setting that is left out
    comes from ``deform-compat run``, the variable ``DEFORM_COMPAT`` or ``deform-compat enable``, or
    else is off. To overrule those, pass ``False``, or ``None`` for ``backend`` and ``cuda_as``.

    Args:
        fast: take the fastest back end, for other packages' deformable attention too. Results then
            equal the float64 reference within the dtype's rounding, but not torchvision's bits.
        backend: force one back end. A call that it declines raises, with the reasons.

            - ``"native"``: torchvision's own kernel, for convolutions.
            - ``"cpu"``: our C++ kernel.
            - ``"triton"``: our Triton kernels, for CUDA.
            - ``"mx_driving"``: the kernels of Ascend's package of that name.
            - ``"npu"``: torch_npu's deformable convolution, for Ascend.
            - ``"grid_sample"``: aggregation and attention through ``F.grid_sample``.
            - ``"portable"``: standard PyTorch operators, for any device.
            - ``"cpu_fallback"``: copies another device's tensors to the CPU, and the result back.
            - ``"reference"``: the slow float64 form that all results are compared with.
        verify: compare the first call of each shape with the float64 reference.
        extensions: supply the compiled extensions of mmcv, DCNv2, DCNv3, DCNv4, Deformable-DETR
            and others, where they are missing or refuse the device.
        report: print a table of the calls and their times to stderr, when the process ends.
        strict: fail the process as it ends, if no deformable call has reached us.
        cuda_as: send what the program asks of CUDA to this device, such as ``"cpu"`` or ``"npu"``.
            ``"auto"`` does nothing where CUDA works. Elsewhere it takes the accelerator that is
            there, or else the CPU.

    Raises:
        ValueError: if ``backend`` is not in that list, or ``cuda_as`` names a device that is
            absent. Nothing has changed by then.
        ImportError: if torch or torchvision is missing, or this torch is one that we cannot use.

    Examples:
        torchvision has no bfloat16 kernel, but its layer takes that type once it is patched.

        >>> import torch, torchvision, deform_compat
        >>> layer = torchvision.ops.DeformConv2d(4, 6, kernel_size=3).bfloat16()
        >>> input = torch.rand(1, 4, 8, 8).bfloat16()
        >>> offset = torch.zeros(1, 18, 6, 6).bfloat16()
        >>> deform_compat.patch()
        >>> layer(input, offset).dtype
        torch.bfloat16
        >>> deform_compat.unpatch()
    """
    choice = _prepare(
        backend,
        cuda_as,
        fast=fast,
        verify=verify,
        extensions=extensions,
        report=report,
        strict=strict,
    )
    with _lock:
        is_in_a_block = len(state.scopes) > 1
        if not is_in_a_block:
            demands.withdraw(choice.switched_off)
        _start(state.scopes[-1], choice)


@contextmanager
def patched(
    *,
    fast: bool | _LeftOut = _LEFT_OUT,
    backend: str | _LeftOut | None = _LEFT_OUT,
    verify: bool | _LeftOut = _LEFT_OUT,
    extensions: bool | _LeftOut = _LEFT_OUT,
    report: bool | _LeftOut = _LEFT_OUT,
    strict: bool | _LeftOut = _LEFT_OUT,
    cuda_as: str | torch.device | _LeftOut | None = _LEFT_OUT,
) -> Iterator[None]:
    """``patch()`` for the length of a ``with`` block, in all threads.

    The earlier state comes back afterwards, also after an error. Blocks may nest or overlap, and
    the open one that began last is in force. A setting that is left out comes from the environment,
    as in ``patch()``, and not from an outer block. ``stats()`` starts from zero in a block.

    Args:
        fast: take the fastest back end, for other packages' deformable attention too.
        backend: force one of the back ends that ``help(patch)`` lists.
        verify: compare the first call of each shape with the float64 reference.
        extensions: supply other packages' compiled extensions.
        report: print a table of the calls and their times to stderr, when the process ends.
        strict: fail the process as it ends, if no deformable call has reached us.
        cuda_as: send what the program asks of CUDA to this device, or to ``"auto"``.

    Raises:
        ValueError: on entering the block, if there is no such back end or device.
        ImportError: on entering the block, as in ``patch()``.

    Examples:
        >>> import torch, torchvision, deform_compat
        >>> layer = torchvision.ops.DeformConv2d(4, 6, kernel_size=3)
        >>> input, offset = torch.rand(1, 4, 8, 8), torch.zeros(1, 18, 6, 6)
        >>> with deform_compat.patched(backend="portable"):
        ...     output = layer(input, offset)
        ...     deform_compat.stats()
        {'portable': 1}
    """
    choice = _prepare(
        backend,
        cuda_as,
        fast=fast,
        verify=verify,
        extensions=extensions,
        report=report,
        strict=strict,
    )
    scope = Scope()
    try:
        with _lock:
            if not is_patched():  # After the block, ``stats()`` is then to show only the block.
                state.scopes[-1].counted_before = dict(state.counts)
            state.scopes.append(scope)
            _start(scope, choice)
        yield
    finally:
        with _lock:
            # It need not be the last scope, since the blocks of two threads may overlap.
            state.scopes[:] = [other for other in state.scopes if other is not scope]
            _reconcile()


def unpatch() -> None:
    """Restores all that the patch replaced, or calls off an auto-patch that is still waiting.

    It takes no arguments, and is harmless if the patch is off. Inside a ``patched()`` block, it
    holds until the block ends. A backward that is pending still runs.
    Extensions that were supplied stay imported, since the models that were built on them need them.

    Examples:
        >>> import torchvision, deform_compat
        >>> deform_compat.patch()
        >>> ours = torchvision.ops.deform_conv2d
        >>> deform_compat.unpatch()
        >>> torchvision.ops.deform_conv2d is ours
        False
    """
    with _lock:
        state.scopes[-1].switched_off = frozenset(FLAGS)
        _stop()


def is_patched() -> bool:
    """Whether the patch is on. It imports neither torch nor torchvision.

    Returns:
        True after ``patch()`` and inside ``patched()``. It is True too while the auto-patch of
        ``DEFORM_COMPAT``, ``run`` or ``enable`` waits for torchvision to be imported.

    Examples:
        >>> import deform_compat
        >>> deform_compat.patch()
        >>> deform_compat.is_patched()
        True
        >>> deform_compat.unpatch()
        >>> deform_compat.is_patched()
        False
    """
    return state.scopes[-1].settings is not None


def patch_on_import(settings: Settings) -> None:
    """The auto-patch. It leaves alone a patch that is in place or already waiting.

    The settings take effect at once. torchvision is patched when the program imports it.
    """
    _arm_the_exit(settings, given=())
    with _lock:
        if not is_patched():
            state.scopes[-1].settings = settings
            state.scopes[-1].switched_off = frozenset()
            _reconcile(wait=True)


def _start_in_a_worker(settings: Settings) -> None:
    """A worker's CUDA must go where its parent's does. It gets all the settings, as a fork does."""
    _arm_the_exit(settings, given=())
    with _lock:
        state.scopes[-1].settings = settings
        _reconcile(wait=not state.installed)


# From arguments to settings.


class _Choice(NamedTuple):
    """What one call of ``patch`` or ``patched`` asks for."""

    settings: Settings
    switched_off: frozenset[str]  # The flags that the caller passed as false.


def _prepare(backend: object, cuda_as: object, **flags: object) -> _Choice:
    """Checks the arguments, imports torchvision, and completes the settings from the environment.

    It must run outside the lock. Another thread may be inside the import of torchvision, and about
    to take the lock for the auto-patch.
    """
    if _is_given(backend) and backend not in (None, *BACKENDS):
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}; got {backend!r}")
    rescue.import_torchvision()
    import deform_compat.core.private  # noqa: F401 - It raises for a torch that we cannot use.

    given = {flag: bool(value) for flag, value in flags.items() if _is_given(value)}
    outside = _settings_of_the_environment()
    if not _is_given(backend):
        backend = outside.backend
    settings = Settings(
        fast=given.get("fast", outside.fast),
        backend=backend if isinstance(backend, str) else None,
        verify=given.get("verify", outside.verify),
        extensions=given.get("extensions", outside.extensions),
        report=given.get("report", outside.report),
        strict=given.get("strict", outside.strict),
        cuda_as=_checked_device(cuda_as) if _is_given(cuda_as) else outside.cuda_as,
    )
    _arm_the_exit(settings, given)
    switched_off = frozenset(flag for flag, is_on in given.items() if not is_on)
    return _Choice(settings, switched_off)


def _checked_device(cuda_as: object) -> str | None:
    if cuda_as is None or cuda_as is False:
        return None
    from deform_compat.cuda_as import target

    name = str(cuda_as)
    if name != AUTO:
        target.find(name)
    return name


def _is_given(argument: object) -> bool:
    """``...`` leaves a setting out too. Taken as a flag's value, it would count as true."""
    return argument is not _LEFT_OUT and argument is not ...


def _settings_of_the_environment() -> Settings:
    words = environment.asked_for(marker.find())
    if words is None or words.settings is None:
        return state.DEFAULTS
    return words.settings


def _arm_the_exit(settings: Settings, given: Collection[str]) -> None:
    """``given`` names the settings that the program itself passed."""
    demands.note(settings, given)
    if settings.verify or settings.strict:
        from deform_compat.report import verdict

        verdict.arm(settings.strict)
    if settings.report:
        from deform_compat.report import process

        process.arm()


# From scopes to the process. All of this runs under the lock.


def _start(scope: Scope, choice: _Choice) -> None:
    scope.settings = choice.settings
    scope.switched_off = choice.switched_off
    scope.counted_before = dict(state.counts)
    state.dealt_with.clear()
    _reconcile()


def _stop() -> None:
    state.scopes[-1].settings = None
    _reconcile()


def _reconcile(wait: bool = False) -> None:
    """Makes the process agree with the last scope. With ``wait``, torchvision is not imported."""
    settings = state.scopes[-1].settings
    state.settings = state.DEFAULTS if settings is None else settings
    state.reporting = _is_reporting()
    if settings is not None and (state.reporting or settings.strict):
        state.reported = settings
    sends_cuda_elsewhere = settings is not None and settings.cuda_as is not None
    workers.hand_over(settings if sends_cuda_elsewhere else None, start=_start_in_a_worker)
    try:
        attachments.update_watches(settings)
        if settings is None:
            attachments.detach_from_torchvision()
        elif wait:
            attachments.wait_for_torchvision(then=_finish_the_auto_patch)
        else:
            attachments.attach_to_torchvision()
    except BaseException:
        if settings is not None and not state.installed:
            # The patch has failed, so ``is_patched()`` must say no. ``unpatch()`` would also switch
            # ``strict`` off, but that is to fail the process.
            _stop()
        raise


def _finish_the_auto_patch() -> None:
    with _lock:  # The import hook calls this, on whichever thread imports torchvision.
        _reconcile()


def _is_reporting() -> bool:
    """The innermost scope that speaks of ``report`` decides.

    So a library's own ``patched()`` block does not hide its calls from the program's report.
    """
    for scope in reversed(state.scopes):
        if "report" in scope.switched_off:
            return False
        if scope.settings is not None and scope.settings.report:
            return True
    return False
