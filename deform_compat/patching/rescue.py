"""Lets a torchvision import whose C++ library is missing or was built for another torch.

``torchvision.extension`` tries to load that library. We step in right after it, before the rest of
torchvision trips over the missing operators. Nothing is changed if the library has loaded.

This file must load where torch does not. What needs torch is in rescued_operator.py and
diagnosis.py.
"""

from __future__ import annotations

import sys
from contextlib import ExitStack
from types import ModuleType

from deform_compat.process.failures import warn
from deform_compat.process.import_hook import Undo, when_imported

_EXTENSION = "torchvision.extension"
_LIBRARY_CHECK = "_assert_has_ops"  # Each of torchvision's compiled operators calls this first.
# These modules only add kernels to the library's operators. Some releases try even without it.
_REGISTRATIONS = ("_meta_registrations", "_autograd_registrations")

cause: str | None = None  # Why the library is unusable, once a rescue has run.
_cuda_mismatch: str | None = None  # torchvision's message, if it was built for another CUDA.


def watch() -> Undo:
    """Rescues torchvision if it needs that: now if it is loaded, or else while it is imported."""
    _forget_failed_import()
    return when_imported(_EXTENSION, _rescue_if_needed, forgive=_forgive_cuda_mismatch)


def import_torchvision() -> None:
    stop_watching = watch()
    try:
        import torchvision  # noqa: F401
    finally:
        stop_watching()


def let_deform_conv_through(undo: ExitStack) -> None:
    """After a rescue, keeps torchvision's own function from refusing for lack of the library.

    A name that was imported before the patch still refers to that function.
    """
    if cause is None:
        return
    module = sys.modules["torchvision.ops.deform_conv"]
    undo.callback(setattr, module, _LIBRARY_CHECK, getattr(module, _LIBRARY_CHECK))
    setattr(module, _LIBRARY_CHECK, lambda: None)


def _lacks_library() -> bool:
    """It is False until torchvision has tried to load the library."""
    has_ops = getattr(sys.modules.get(_EXTENSION), "_has_ops", None)
    return has_ops is not None and not has_ops()


def _forget_failed_import() -> None:
    """A failed import leaves submodules behind, which the next would not attach to the package."""
    if "torchvision" in sys.modules or not _lacks_library():
        return
    for name in list(sys.modules):
        if name.startswith("torchvision."):
            del sys.modules[name]


def _is_cuda_mismatch(error: Exception) -> bool:
    """torchvision raises a plain RuntimeError, so only its message tells."""
    return isinstance(error, RuntimeError) and "compiled with different CUDA" in str(error)


def _forgive_cuda_mismatch(error: Exception) -> bool:
    """Keeps ``torchvision.extension`` despite that error, as if it had found no library.

    The check that raises is the module's last statement, so the module is whole.
    """
    global _cuda_mismatch
    if not _is_cuda_mismatch(error):
        return False
    message = str(error)
    _cuda_mismatch = message

    def refuse() -> None:
        raise RuntimeError(message)

    namespace = vars(sys.modules[_EXTENSION])
    namespace["_HAS_OPS"] = False
    namespace["_has_ops"] = lambda: False
    namespace[_LIBRARY_CHECK] = refuse
    return True


def _rescue_if_needed() -> None:
    global cause
    if not _lacks_library():
        return
    from deform_compat.native import torchvision_op
    from deform_compat.patching import diagnosis, rescued_operator

    # In old releases it is the real _meta_registrations that imports torchvision.extension. It is
    # then too late to put an empty module in its place, and it goes on to ask for nms.
    if hasattr(sys.modules.get("torchvision._meta_registrations"), "__file__"):
        rescued_operator.define_nms()
    for name in _REGISTRATIONS:
        _preempt_with_empty_module(name)
    torchvision_op.import_error.cache_clear()  # It may remember an earlier, failed import.
    if cause is not None:
        return  # An earlier rescue has done the rest, which lasts.
    rescued_operator.define()
    torchvision_op.unusable = "torchvision's C++ library is unusable"
    cause = diagnosis.library_fault(sys.modules[_EXTENSION], _cuda_mismatch)
    warn(
        f"{cause}. Deformable convolution works without the library, but nms and "
        f"torchvision's other compiled operators do not. {diagnosis.remedy()}"
    )


def _preempt_with_empty_module(name: str) -> None:
    """Makes ``from torchvision import <name>`` run nothing, unless that import has begun."""
    whole_name = f"torchvision.{name}"
    if whole_name not in sys.modules:
        empty = ModuleType(whole_name)
        sys.modules[whole_name] = empty
        setattr(sys.modules["torchvision"], name, empty)
