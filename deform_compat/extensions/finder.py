"""Supplies a compiled extension's module when the real one is absent or fails to load.

What is hooked: the import of each name that ``names.FOREIGN`` marks ``SUPPLY``. Any other
extension is left to unlisted.py. A real build that loads, or has loaded, is handed to
real_builds.py. Queries for DCNv3's version go to version.py.
When: ``patch(extensions=True)`` calls ``arm``. The auto-patch may do that before torch is imported,
so this module imports little until a name matches.
The undo: the function that ``arm`` returns ends all of that. The modules that were supplied stay
in ``sys.modules``, since the models that were built on them need them.
"""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location

from deform_compat.extensions import namesakes, unlisted
from deform_compat.names import COMMON, SUPPLY, foreign, row_for
from deform_compat.process.import_hook import find_elsewhere, supply, supply_last, when_imported
from deform_compat.process.modules import SUPPLIED, globals_of, is_supplied, loaded
from deform_compat.settings import state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.metadata import Distribution, DistributionFinder

_ENDINGS = tuple(row.ending for row in foreign(SUPPLY))
_DISTRIBUTIONS = {"mmcv": "mmcv-lite"}  # What to install, where it is not the package's own name.


def arm() -> Callable[[], None]:
    """Returns the undo."""
    undo = ExitStack()
    undo.callback(_withdraw_dcnv3)
    supplier = _Supplier(undo)
    undo.callback(supply(supplier))
    last_resort = unlisted.LastResort()
    last_resort.invalidate_caches()
    undo.callback(supply_last(last_resort))
    undo.callback(when_imported("pkg_resources", _announce_dcnv3))
    for name in tuple(sys.modules):
        if isinstance(name, str):  # Programs put all sorts of keys there.
            supplier.guard_if_real(name)
    return undo.close


def spec_for(name: str) -> ModuleSpec:
    """The spec of the module that is listed under this name, or else of the common stand-in."""
    return _supplied_spec(name) or unlisted.spec_with(name, bindings=None)


def status() -> dict[str, str]:
    """One line for each module, for ``info``. Nothing is imported to find it out."""
    return {name: _status(name) for name in _ENDINGS if not _is_in_a_supplied_package(name)}


class _Supplier:
    """What process/import_hook.py asks about every import."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo

    def find_spec(self, name: str, path: "Sequence[str] | None") -> "ModuleSpec | None":
        supplied = _supplied_spec(name)
        if supplied is None:
            return self._spec_of_an_unlisted_library(name, path)
        real = _find_real(name, path)
        if real is None:
            return None if namesakes.is_meant_as_a_class(name) else _with_sources(supplied, path)
        if namesakes.is_unrelated(real):
            return None
        if real.origin is None:  # It is a bare folder, such as a clone. Its files stay importable.
            our_folders = supplied.submodule_search_locations or []
            their_folders = real.submodule_search_locations or []
            supplied.submodule_search_locations = [*our_folders, *their_folders]
            return supplied
        return self._with_a_fallback(real, lambda: _with_sources(supplied, path))

    def _spec_of_an_unlisted_library(
        self, name: str, path: "Sequence[str] | None"
    ) -> "ModuleSpec | None":
        # Code that has not imported torch cannot be loading one of torch's extensions.
        if not unlisted.has_a_usual_name(name) or "torch" not in sys.modules:
            return None
        real = _find_real(name, path)
        if real is None or not unlisted.is_a_candidate(name, real.origin):
            return None
        return self._with_a_fallback(real, lambda: unlisted.spec_for_a_broken_library(real, path))

    def _with_a_fallback(
        self, real: ModuleSpec, stand_in: "Callable[[], ModuleSpec | None]"
    ) -> ModuleSpec:
        from deform_compat.extensions.fallback import FallbackLoader

        real.loader = FallbackLoader(real, stand_in, on_real=self.guard_if_real)
        return real

    def find_distributions(
        self, context: "DistributionFinder.Context | None" = None
    ) -> "list[Distribution]":
        """It answers only when asked by name, so that lists of installed packages stay true."""
        if context is None or (context.name or "").lower() != "dcnv3" or not _supplies_dcnv3():
            return []
        from deform_compat.extensions import version

        return version.distributions(context)

    def guard_if_real(self, name: str) -> None:
        """If the loaded module of that name is a real build, its entry points get wrappers."""
        module = sys.modules.get(name)
        if module is None or is_supplied(module):
            return
        supplied = _supplied_spec(name)
        if supplied is not None:
            from deform_compat.extensions import real_builds

            real_builds.guard(module, lambda: vars(loaded(supplied)), self._undo)
        elif unlisted.is_a_candidate(name, globals_of(module).get("__file__")):
            unlisted.guard_if_deformable(module, self._undo)


def _supplied_spec(name: str) -> "ModuleSpec | None":
    if not name.endswith(_ENDINGS):  # Every import comes here, and nearly all leave at once.
        return None
    row = row_for(name)
    if row is None:
        return None
    return spec_from_file_location(name, os.path.join(SUPPLIED, *row.ours.split("/")))


def _with_sources(supplied: ModuleSpec, path: "Sequence[str] | None") -> ModuleSpec:
    """A listed extension needs no sources. If it has some, they may bind more than we have."""
    if supplied.origin != os.path.join(SUPPLIED, COMMON):
        return supplied
    found = unlisted.sources_of(supplied.name, path)
    return supplied if found is None else unlisted.spec_with(supplied.name, found.bindings)


def _is_ours(spec: ModuleSpec) -> bool:
    return spec.origin is not None and spec.origin.startswith(SUPPLIED)


def _find_real(name: str, path: "Sequence[str] | None") -> "ModuleSpec | None":
    """Inside a supplied package, Python's own finders would find our files. Those do not count."""
    spec = find_elsewhere(name, path)
    if spec is None or _is_ours(spec):
        return None
    return spec


def _loaded_spec(name: str) -> "ModuleSpec | None":
    return getattr(sys.modules.get(name), "__spec__", None)


def _supplies_dcnv3() -> bool:
    spec = _loaded_spec("DCNv3") or _find_real("DCNv3", None)
    return spec is None or spec.origin is None or _is_ours(spec)


def _announce_dcnv3() -> None:
    if _supplies_dcnv3():
        from deform_compat.extensions import version

        version.announce()


def _withdraw_dcnv3() -> None:
    """A ``DCNv3`` that has been imported stays, and so does its version."""
    if "pkg_resources" in sys.modules and "DCNv3" not in sys.modules:
        from deform_compat.extensions import version

        version.withdraw()


def _is_in_a_supplied_package(name: str) -> bool:
    return "." in name and name.partition(".")[0] in _ENDINGS


def _status(name: str) -> str:
    if is_supplied(sys.modules.get(name)):
        return "supplied"
    path = None
    parent = name.rpartition(".")[0]
    if parent:
        package = _find_real(parent, None)
        if package is None or package.origin is None:
            return f"not supplied, since {_DISTRIBUTIONS.get(parent, parent)} is not installed"
        path = package.submodule_search_locations

    loaded = _loaded_spec(name)
    real = loaded or _find_real(name, path)
    if real is not None and namesakes.is_unrelated(real):
        return f"not supplied, since another module has this name ({real.origin or 'a folder'})"
    supplied = "supplied" if state.settings.extensions else "supplied with extensions on"
    if real is None or real.origin is None:
        return supplied
    if loaded is not None:
        return f"installed at {real.origin}"
    return f"installed at {real.origin}; {supplied} if that fails to load"
