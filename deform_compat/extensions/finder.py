"""Supplies a compiled extension's module when the real one is absent or fails to load.

The auto-patch arms it before torch is imported, so it imports next to nothing until a name matches.
"""

import os
import sys

from deform_compat.startup import state
from deform_compat.startup.import_hook import find_elsewhere, supply, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from importlib.metadata import Distribution, DistributionFinder

_FOLDER = os.path.join(os.path.dirname(__file__), "supplied")
_FILES = {
    "mmcv._ext": ("mmcv_ext.py",),
    "dcn_v2": ("dcn_v2.py",),
    "_ext": ("dcn_v2_ext.py",),
    "DCNv3": ("dcnv3.py",),
    "DCNv4": ("dcnv4", "__init__.py"),
    "DCNv4.ext": ("dcnv4", "ext.py"),
}


def arm() -> "Callable[[], None]":
    """Returns the undo. Modules that were supplied stay, as the models built on them need them."""
    cancels = supply(_Supplier()), when_imported("pkg_resources", _announce_dcnv3)

    def disarm() -> None:
        for cancel in cancels:
            cancel()
        if "pkg_resources" in sys.modules and "DCNv3" not in sys.modules:
            from deform_compat.extensions import version

            version.withdraw()

    return disarm


def status() -> "dict[str, str]":
    """One line for each module. Nothing is imported to find it out."""
    return {name: _status(name) for name in _FILES if name != "DCNv4.ext"}


class _Supplier:
    def find_spec(self, name: str, path: "Sequence[str] | None") -> "ModuleSpec | None":
        if name not in _FILES:
            return None
        real = _find_real(name, path)
        if _is_unrelated(real):
            return None
        from importlib.util import spec_from_file_location

        supplied = spec_from_file_location(name, os.path.join(_FOLDER, *_FILES[name]))
        assert supplied is not None
        if real is None:
            return supplied
        if real.origin is None:  # a bare folder, such as a clone; what is in it stays importable
            own = supplied.submodule_search_locations or []
            supplied.submodule_search_locations = [*own, *(real.submodule_search_locations or [])]
            return supplied
        from deform_compat.extensions.fallback import FallbackLoader

        real.loader = FallbackLoader(real, supplied)
        return real

    def find_distributions(
        self, context: "DistributionFinder.Context | None" = None
    ) -> "list[Distribution]":
        """Only when asked by name, so that lists of installed packages stay true."""
        if context is None or (context.name or "").lower() != "dcnv3" or not _supplies_dcnv3():
            return []
        from deform_compat.extensions import version

        return version.distributions(context)


def _supplies_dcnv3() -> bool:
    spec = getattr(sys.modules.get("DCNv3"), "__spec__", None) or _find_real("DCNv3", None)
    return spec is None or spec.origin is None or _is_supplied(spec)


def _announce_dcnv3() -> None:
    if _supplies_dcnv3():
        from deform_compat.extensions import version

        version.announce()


def _is_supplied(spec: "ModuleSpec") -> bool:
    return (spec.origin or "").startswith(_FOLDER)


def _find_real(name: str, path: "Sequence[str] | None") -> "ModuleSpec | None":
    spec = find_elsewhere(name, path)
    return None if spec is None or _is_supplied(spec) else spec


def _is_unrelated(spec: "ModuleSpec | None") -> bool:
    """Anyone may name a module ``_ext``. DCNv2's is a library with its function's name in it."""
    if spec is None or spec.name != "_ext":
        return False
    if spec.origin is None or not spec.origin.endswith((".so", ".pyd")):
        return True
    try:
        with open(spec.origin, "rb") as library:
            return b"dcn_v2_forward" not in library.read()
    except OSError:
        return True


def _status(name: str) -> str:
    loaded = getattr(sys.modules.get(name), "__spec__", None)
    if loaded is not None and _is_supplied(loaded):
        return "supplied"
    path = None
    if name == "mmcv._ext":
        package = _find_real("mmcv", None)
        if package is None or package.origin is None:
            return "not supplied, since mmcv-lite is not installed"
        path = package.submodule_search_locations
    real = loaded or _find_real(name, path)
    if real is not None and _is_unrelated(real):
        return f"not supplied, since another module has this name ({real.origin or 'a folder'})"
    supplied = "supplied" if state.settings.extensions else "supplied with extensions on"
    if real is None or real.origin is None:
        return supplied
    return f"installed at {real.origin}" + ("" if loaded else f"; {supplied} if that fails to load")
