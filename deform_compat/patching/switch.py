"""``patch``, ``unpatch``, ``patched`` and ``is_patched``."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from deform_compat.core import settings
from deform_compat.core.settings import Settings
from deform_compat.dispatch import record
from deform_compat.dispatch.table import BACKEND_NAMES
from deform_compat.patching import pending, rescue

_lock = threading.RLock()
_undo: ExitStack | None = None


def patch(
    *,
    fast: bool = False,
    backend: str | None = None,
    verify: bool = False,
    extensions: bool = False,
) -> None:
    """Routes torchvision's deformable convolution by device. A later call replaces the settings.

    Args:
        fast: take the fastest back end. Without it, what torchvision computes keeps its bits.
        backend: force one back end. A call that it declines raises, with the reasons.
        verify: compare the first call of each shape with the float64 reference.
        extensions: supply ``mmcv._ext``, DCNv2, DCNv3 and DCNv4 where they are missing.
    """
    if backend is not None and backend not in BACKEND_NAMES:
        raise ValueError(f"backend must be one of {', '.join(BACKEND_NAMES)}; got {backend!r}")
    _apply(Settings(bool(fast), backend, bool(verify), bool(extensions)))
    record.reset()


def unpatch() -> None:
    """Restores torchvision, or calls off an auto-patch that is still waiting for it."""
    global _undo
    with _lock:
        undo, _undo = _undo, None
        pending.disarm()
        pending.put_in_force(settings.DEFAULTS)
        if undo is not None:
            undo.close()


def is_patched() -> bool:
    """True too while an auto-patch waits for torchvision to be imported."""
    return _undo is not None or pending.is_armed


@contextmanager
def patched(
    *,
    fast: bool = False,
    backend: str | None = None,
    verify: bool = False,
    extensions: bool = False,
) -> Iterator[None]:
    """``patch()`` for the length of a block, in all threads. The earlier state is then restored."""
    earlier = settings.current if is_patched() else None
    patch(fast=fast, backend=backend, verify=verify, extensions=extensions)
    try:
        yield
    finally:
        if earlier is None:
            unpatch()
        else:
            _apply(earlier)


def complete_auto_patch() -> None:
    """Calls made while it waited stay counted."""
    with _lock:
        if pending.is_armed:
            _install(settings.current)


def _apply(wanted: Settings) -> None:
    # Outside the lock: another thread may be in the same import, on its way to the auto-patch.
    rescue.import_torchvision()
    with _lock:
        _install(wanted)


def _install(wanted: Settings) -> None:
    global _undo
    from deform_compat.export import hooks
    from deform_compat.patching.function_swap import swap_function
    from deform_compat.patching.registration import register_kernels

    if _undo is None:
        with ExitStack() as undo:  # a failure half way leaves nothing behind
            swap_function(undo)
            register_kernels(undo)
            rescue.let_deform_conv_through(undo)
            hooks.install(undo)
            _undo = undo.pop_all()
    else:
        swap_function(_undo)
    pending.disarm()
    pending.put_in_force(wanted)
