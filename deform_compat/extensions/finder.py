"""Supplies a compiled extension's module when the real one is absent or fails to load.

The auto-patch arms it before torch is imported, so it imports little until a name matches.
"""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from typing import TYPE_CHECKING

from deform_compat.names import SUPPLY, foreign
from deform_compat.process.import_hook import find_elsewhere, supply, when_imported
from deform_compat.process.modules import SUPPLIED, frames_from, is_supplied
from deform_compat.settings import state

if TYPE_CHECKING:
    from importlib.metadata import Distribution, DistributionFinder

_ROWS = foreign(SUPPLY)
_ENDINGS = tuple(row.ending for row in _ROWS)
_PROOFS = {row.module: row.proof for row in _ROWS if row.proof}


def arm() -> Callable[[], None]:
    """Returns the undo. Modules that were supplied stay, as the models built on them need them."""
    undo = ExitStack()

    def guard(name: str) -> None:
        module, supplied = sys.modules.get(name), _supplied_spec(name)
        if supplied is not None and module is not None and not is_supplied(module):
            from deform_compat.extensions import real_builds

            real_builds.guard(module, supplied, undo)

    undo.callback(supply(_Supplier(guard)))
    undo.callback(when_imported("pkg_resources", _announce_dcnv3))
    for name in tuple(sys.modules):
        if isinstance(name, str) and name.endswith(_ENDINGS):
            guard(name)

    def disarm() -> None:
        undo.close()
        if "pkg_resources" in sys.modules and "DCNv3" not in sys.modules:
            from deform_compat.extensions import version

            version.withdraw()

    return disarm


def status() -> dict[str, str]:
    """One line for each module. Nothing is imported to find it out."""
    names = [name for name in _ENDINGS if "." not in name or name.split(".")[0] not in _ENDINGS]
    return {name: _status(name) for name in names}


class _Supplier:
    def __init__(self, on_real: Callable[[str], None]) -> None:
        self._on_real = on_real

    def find_spec(self, name: str, path: "Sequence[str] | None") -> "ModuleSpec | None":
        supplied = _supplied_spec(name)
        if supplied is None:
            return None
        real = _find_real(name, path)
        if _is_unrelated(real) or (real is None and _wants_a_class(name)):
            return None
        if real is None:
            return supplied
        if real.origin is None:  # a bare folder, such as a clone; what is in it stays importable
            own = supplied.submodule_search_locations or []
            supplied.submodule_search_locations = [*own, *(real.submodule_search_locations or [])]
            return supplied
        from deform_compat.extensions.fallback import FallbackLoader

        real.loader = FallbackLoader(real, supplied, self._on_real)
        return real

    def find_distributions(
        self, context: "DistributionFinder.Context | None" = None
    ) -> "list[Distribution]":
        """Only when asked by name, so that lists of installed packages stay true."""
        if context is None or (context.name or "").lower() != "dcnv3" or not _supplies_dcnv3():
            return []
        from deform_compat.extensions import version

        return version.distributions(context)


def spec_for(name: str, otherwise: str) -> "ModuleSpec | None":
    """Of the module that we supply under this name, or else of that file."""
    return _supplied_spec(name) or spec_from_file_location(name, os.path.join(SUPPLIED, otherwise))


def _supplied_spec(name: str) -> "ModuleSpec | None":
    if not name.endswith(_ENDINGS):
        return None
    for row in _ROWS:
        if row.matches(name):
            return spec_from_file_location(name, os.path.join(SUPPLIED, *row.ours.split("/")))
    return None


def _wants_a_class(name: str) -> bool:
    """``from layers import DCNv2`` must keep failing, though Python tries it as a submodule."""
    if not name.endswith(".DCNv2"):
        return False
    for frame in frames_from(sys._getframe()):
        if frame.f_code.co_name in ("_handle_fromlist", "<module>"):
            return frame.f_code.co_name == "_handle_fromlist"
    return False


def _supplies_dcnv3() -> bool:
    spec = getattr(sys.modules.get("DCNv3"), "__spec__", None) or _find_real("DCNv3", None)
    return spec is None or spec.origin is None or _is_supplied(spec)


def _announce_dcnv3() -> None:
    if _supplies_dcnv3():
        from deform_compat.extensions import version

        version.announce()


def _is_supplied(spec: ModuleSpec) -> bool:
    return (spec.origin or "").startswith(SUPPLIED)


def _find_real(name: str, path: "Sequence[str] | None") -> "ModuleSpec | None":
    spec = find_elsewhere(name, path)
    return None if spec is None or _is_supplied(spec) else spec


def _is_unrelated(spec: "ModuleSpec | None") -> bool:
    if spec is not None and spec.name.rpartition(".")[2] == "DCNv2":
        # Many a layer's own file has this name, and so does the Deep & Cross Network.
        folders = spec.submodule_search_locations or ()
        has_the_layer = any(os.path.isfile(os.path.join(one, "dcn_v2.py")) for one in folders)
        return spec.origin is None or not has_the_layer
    if spec is None or spec.name not in _PROOFS:
        return False
    if spec.origin is None:
        return spec.name == "_ext"  # a folder named DCN may be a clone
    if not spec.origin.endswith((".so", ".pyd")):
        return True
    try:
        with open(spec.origin, "rb") as library:
            return _PROOFS[spec.name] not in library.read()
    except OSError:
        return True


def _status(name: str) -> str:
    if is_supplied(sys.modules.get(name)):
        return "supplied"
    loaded, path = getattr(sys.modules.get(name), "__spec__", None), None
    if parent := name.rpartition(".")[0]:
        package = _find_real(parent, None)
        if package is None or package.origin is None:
            return f"not supplied, since {parent.replace('mmcv', 'mmcv-lite')} is not installed"
        path = package.submodule_search_locations
    real = loaded or _find_real(name, path)
    if real is not None and _is_unrelated(real):
        return f"not supplied, since another module has this name ({real.origin or 'a folder'})"
    supplied = "supplied" if state.settings.extensions else "supplied with extensions on"
    if real is None or real.origin is None:
        return supplied
    return f"installed at {real.origin}" + ("" if loaded else f"; {supplied} if that fails to load")
