"""Lets a torchvision import whose C++ library is missing or was built for another torch.

It must load where torch does not, so what needs torch is in ``rescued_operator`` and ``diagnosis``.
Nothing is changed in a torchvision whose library loads.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from deform_compat.process.import_hook import warn, when_imported

_EXTENSION = "torchvision.extension"
# They only add kernels to the library's operators, and some releases do so even without it.
_REGISTRATIONS = ("_meta_registrations", "_autograd_registrations")

cause: "str | None" = None  # why the library is unusable, once a rescue has run
_cuda_mismatch: "str | None" = None


def watch() -> Callable[[], None]:
    """Steps in right after torchvision has tried to load its library. Returns the cancel."""
    _forget_failed_import()
    return when_imported(_EXTENSION, _rescue_if_needed, _forgive_cuda_mismatch)


def import_torchvision() -> None:
    cancel = watch()
    try:
        __import__("torchvision")
    finally:
        cancel()


def let_deform_conv_through(undo: ExitStack) -> None:
    """torchvision's function, which early aliases still name, first asks for the library."""
    if cause is not None:
        module: Any = sys.modules["torchvision.ops.deform_conv"]
        undo.callback(setattr, module, "_assert_has_ops", module._assert_has_ops)
        module._assert_has_ops = lambda: None


def _lacks_library() -> bool:
    extension = sys.modules.get(_EXTENSION)
    return hasattr(extension, "_has_ops") and not extension._has_ops()  # type: ignore[union-attr]


def _forget_failed_import() -> None:
    """It leaves submodules behind, which the next import would not attach to the new package."""
    if "torchvision" not in sys.modules and _lacks_library():
        for name in [name for name in sys.modules if name.startswith("torchvision.")]:
            del sys.modules[name]


def _forgive_cuda_mismatch(error: Exception) -> bool:
    """The check is the module's last statement, so the module is whole."""
    global _cuda_mismatch
    if not (isinstance(error, RuntimeError) and "compiled with different CUDA" in str(error)):
        return False
    _cuda_mismatch = message = str(error)

    def refuse() -> None:
        raise RuntimeError(message)

    vars(sys.modules[_EXTENSION]).update(_HAS_OPS=False, _has_ops=bool, _assert_has_ops=refuse)
    return True


def _rescue_if_needed() -> None:
    global cause
    if not _lacks_library():
        return
    from deform_compat.native import torchvision_op
    from deform_compat.patching import diagnosis, rescued_operator

    # Old releases are inside the real one by now, too late for an empty one to take its place.
    if hasattr(sys.modules.get("torchvision._meta_registrations"), "__file__"):
        rescued_operator.define_nms()
    for name in _REGISTRATIONS:
        empty = type(sys)(f"torchvision.{name}")
        if sys.modules.setdefault(empty.__name__, empty) is empty:
            setattr(sys.modules["torchvision"], name, empty)
    torchvision_op.import_error.cache_clear()
    if cause is None:
        rescued_operator.define()
        torchvision_op.unusable = "torchvision's C++ library is unusable"
        cause = diagnosis.library_fault(sys.modules[_EXTENSION], _cuda_mismatch)
        warn(
            f"{cause}. Deformable convolution works without the library, but nms and "
            f"torchvision's other compiled operators do not. {diagnosis.remedy()}"
        )
