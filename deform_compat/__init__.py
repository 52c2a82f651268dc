"""Deformable convolution on any device: ``import deform_compat; deform_compat.patch()``.

PYTEST_DONT_REWRITE, or pytest warns that ``DEFORM_COMPAT`` loaded its plug-in's package first.
"""

# This runs at interpreter start-up when the patch is on, so it imports nothing, not even typing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from deform_compat import export as export
    from deform_compat import testing as testing
    from deform_compat.dispatch.counts import stats
    from deform_compat.dispatch.explain import explain
    from deform_compat.dispatch.functions import (
        deform_aggregate,
        deform_attention,
        deform_conv1d,
        deform_conv2d,
        deform_conv3d,
    )
    from deform_compat.patching.switch import is_patched, patch, patched, unpatch

__version__ = "0.4.0"
__all__ = [
    "deform_aggregate",
    "deform_attention",
    "deform_conv1d",
    "deform_conv2d",
    "deform_conv3d",
    "explain",
    "is_patched",
    "patch",
    "patched",
    "stats",
    "unpatch",
]

# The module that defines each of those. It is imported when the name is first used.
_HOMES = {
    "deform_aggregate": "dispatch.functions",
    "deform_attention": "dispatch.functions",
    "deform_conv1d": "dispatch.functions",
    "deform_conv2d": "dispatch.functions",
    "deform_conv3d": "dispatch.functions",
    "explain": "dispatch.explain",
    "is_patched": "patching.switch",
    "patch": "patching.switch",
    "patched": "patching.switch",
    "stats": "dispatch.counts",
    "unpatch": "patching.switch",
}
_PUBLIC_MODULES = ("export", "testing")


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name in _PUBLIC_MODULES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # A patch that was asked for at start-up must be in force before the program's own calls.
    import_module(f"{__name__}.dormant").wake()
    value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    globals()[name] = value  # The next use finds it without this function.
    return value


def __dir__() -> "list[str]":
    return sorted({*globals(), *__all__})
