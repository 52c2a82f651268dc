"""The import hook, through which the package learns of other people's imports.

It offers three things. Each returns a function that undoes it.

    a watch         ``when_imported`` and ``whenever_matched`` call back once a module has run
    a supplier      ``supply`` lets an object answer an import before Python's own finders do
    a last resort   ``supply_last`` lets an object answer an import that no finder has answered

Its two finders join ``sys.meta_path`` at first use, one at each end, and stay. With no watch and no
supplier, they find nothing and change nothing.
"""

from __future__ import annotations

import sys
from _thread import get_ident
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from itertools import takewhile
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple, Protocol

from deform_compat.process.failures import warn

if TYPE_CHECKING:
    from importlib.abc import Loader
    from importlib.metadata import Distribution, DistributionFinder

Undo = Callable[[], None]


class Supplier(Protocol):
    """It may also have a finder's ``find_distributions`` or ``invalidate_caches``."""

    def find_spec(self, name: str, path: Sequence[str] | None, /) -> ModuleSpec | None: ...


class _Search(NamedTuple):
    """A call of ``find_elsewhere`` that is under way."""

    thread: int
    module_name: str


_watches: list[_Watch] = []
_suppliers: list[Supplier] = []
_last_resorts: list[Supplier] = []
_searches: set[_Search] = set()


def when_imported(
    module_name: str,
    callback: Callable[[], object],
    forgive: Callable[[Exception], bool] | None = None,
) -> Undo:
    """Calls ``callback()`` once: now if the module is loaded, or else right after it loads.

    A failure of the callback becomes a warning, since the import is somebody else's. If the module
    itself raises, ``forgive(error)`` may answer True to keep the module as far as it ran.
    """

    def matches(name: str) -> bool:
        return name == module_name

    def call_once(name: str) -> None:
        watch.cancel()
        callback()

    watch = _Watch(matches, call_once, forgive)
    if sys.modules.get(module_name) is not None:
        watch.notify(module_name)
    else:
        _watches.append(watch)
        _install_finder()
    return watch.cancel


def whenever_matched(matches: Callable[[str], object], callback: Callable[[str], object]) -> Undo:
    """Calls ``callback(name)`` for each module that matches: now if loaded, and after each load."""
    watch = _Watch(matches, callback, forgive=None)
    _watches.append(watch)
    _install_finder()
    for name in tuple(sys.modules):  # Programs put all sorts of keys and values there.
        if isinstance(name, str) and matches(name) and sys.modules.get(name) is not None:
            watch.notify(name)
    return watch.cancel


def supply(supplier: Supplier) -> Undo:
    """Has each import ask ``supplier`` before it asks the other finders."""
    _suppliers.append(supplier)
    _install_finder()
    return lambda: _suppliers.remove(supplier)


def supply_last(supplier: Supplier) -> Undo:
    """Has each import that would fail ask ``supplier``. One that succeeds pays nothing for that."""
    _last_resorts.append(supplier)
    if _LAST_FINDER not in sys.meta_path:
        sys.meta_path.append(_LAST_FINDER)
    return lambda: _last_resorts.remove(supplier)


def find_elsewhere(
    name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
) -> ModuleSpec | None:
    """What the import would find without our finders."""
    return _find_with(tuple(sys.meta_path), name, path, target)


def _find_with(
    finders: Sequence[object], name: str, path: Sequence[str] | None, target: ModuleType | None
) -> ModuleSpec | None:
    # Skipping our finders in the loop would not do, since another package's finder may ask them.
    search = _Search(get_ident(), name)
    _searches.add(search)
    try:
        for finder in finders:
            if hasattr(finder, "find_spec"):  # A finder from before Python 3.4 has none.
                spec: ModuleSpec | None = finder.find_spec(name, path, target)
                if spec is not None:
                    return spec
    finally:
        _searches.discard(search)
    return None


def _install_finder() -> None:
    # It stays for good: removing it would make an import on another thread skip the next finder.
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _Watch:
    """A callback for the modules whose names match."""

    def __init__(
        self,
        matches: Callable[[str], object],
        callback: Callable[[str], object],
        forgive: Callable[[Exception], bool] | None,
    ) -> None:
        self.matches = matches
        self._callback = callback
        self._forgive = forgive

    def cancel(self) -> None:
        if self in _watches:
            _watches.remove(self)

    def forgives(self, error: Exception) -> bool:
        return self._forgive is not None and self._forgive(error)

    def notify(self, name: str) -> None:
        try:
            self._callback(name)
        except Exception as error:
            warn(f"could not patch {name}: {type(error).__name__}: {error}")


def _watches_of(module_name: str) -> list[_Watch]:
    # The copy is for another thread, which may add or cancel a watch meanwhile.
    return [watch for watch in tuple(_watches) if watch.matches(module_name)]


class _Finder:
    """Asks the suppliers for each module, and wraps the loader of a module that is watched."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if _Search(get_ident(), name) in _searches:
            return None
        spec = _ask(_suppliers, name, path)
        if not _watches_of(name):  # This comes second, since a supplier may change the answer.
            return spec
        if spec is None:
            spec = find_elsewhere(name, path, target)
        if spec is not None and spec.loader is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _NotifyingLoader(name, spec.loader)  # type: ignore[assignment]
        return spec

    def find_distributions(
        self, context: DistributionFinder.Context | None = None
    ) -> list[Distribution]:
        distributions = []
        for supplier in tuple(_suppliers):
            if hasattr(supplier, "find_distributions"):
                distributions.extend(supplier.find_distributions(context))
        return distributions


_FINDER = _Finder()


class _LastFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not _last_resorts or _Search(get_ident(), name) in _searches:
            return None
        # Other finders may have joined the list after this one, and their answers come first.
        # Their order does not matter here, since Python asks them again if one has an answer.
        later_finders = list(takewhile(lambda finder: finder is not self, reversed(sys.meta_path)))
        if _find_with(later_finders, name, path, target) is not None:
            return None
        return _ask(_last_resorts, name, path)

    def invalidate_caches(self) -> None:
        for supplier in tuple(_last_resorts):
            if hasattr(supplier, "invalidate_caches"):
                supplier.invalidate_caches()


_LAST_FINDER = _LastFinder()


def _ask(suppliers: Sequence[Supplier], name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    for supplier in tuple(suppliers):
        spec = supplier.find_spec(name, path)
        if spec is not None:
            return spec
    return None


class _NotifyingLoader:
    """Runs a module with its real loader, and then tells the watches.

    The finder cannot tell them, since a program may ask for a spec and never load the module.
    """

    def __init__(self, name: str, real: Loader) -> None:
        self._name = name
        self._real = real

    def __getattr__(self, attribute: str) -> object:
        # ``self._real`` would recurse for ever on the blank instance that ``copy`` makes.
        real = object.__getattribute__(self, "_real")
        return getattr(real, attribute)

    def exec_module(self, module: ModuleType) -> None:
        self._step_aside(module)
        try:
            self._real.exec_module(module)
        except Exception as error:
            if not any(watch.forgives(error) for watch in _watches_of(self._name)):
                raise
        for watch in _watches_of(self._name):
            # A callback may cancel a later watch.
            if self._name in sys.modules and watch in _watches:
                watch.notify(self._name)

    def _step_aside(self, module: ModuleType) -> None:
        """Gives the module its real loader back, so that it keeps no trace of this one."""
        spec = module.__spec__
        if spec is not None and spec.loader is self:  # type: ignore[comparison-overlap]
            spec.loader = self._real
            module.__loader__ = self._real
