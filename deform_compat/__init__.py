"""Deformable convolution on any device: ``import deform_compat; deform_compat.patch()``.

PYTEST_DONT_REWRITE, or pytest warns that ``DEFORM_COMPAT`` loaded its plug-in's package first.
"""

# This runs at interpreter start-up when the patch is on, so it imports nothing, not even typing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from deform_compat import export as export
    from deform_compat import testing as testing
    from deform_compat.dispatch.functions import (
        deform_aggregate,
        deform_attention,
        deform_conv1d,
        deform_conv2d,
        deform_conv3d,
        explain,
    )
    from deform_compat.dispatch.record import stats
    from deform_compat.patching.switch import is_patched, patch, patched, unpatch

__version__ = "0.3.0"
__all__ = ["deform_aggregate", "deform_conv1d", "deform_conv2d", "deform_conv3d"]
__all__ += ["deform_attention", "explain", "is_patched", "patch", "patched", "stats", "unpatch"]

_HOMES = {
    **dict.fromkeys(__all__, "dispatch.functions"),
    **{name: "patching.switch" for name in __all__ if "patch" in name},
    "stats": "dispatch.record",
}


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name in ("export", "testing"):
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_module(f"{__name__}.dormant").wake()
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> "list[str]":
    return sorted({*globals(), *__all__})
