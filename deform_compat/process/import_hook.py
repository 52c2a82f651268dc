"""The import finder: it runs a function once a module has loaded, and supplies missing ones."""

import sys
from _thread import get_ident
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Forgive = Callable[[Exception], bool]
OnModule = Callable[[str], object]


def when_imported(
    module_name: str, callback: Callable[[], object], forgive: "Forgive | None" = None
) -> Callable[[], None]:
    """Calls ``callback()`` once: now if the module is loaded, or else right after it loads.

    A failure of the callback becomes a warning, since the import is somebody else's. If the module
    itself raises, ``forgive(error)`` may answer True to keep it as far as it ran.
    Returns a function that cancels the wait.
    """

    def once(name: str) -> None:
        watch.cancel()
        callback()

    watch = _Watch(module_name.__eq__, once, forgive)
    if sys.modules.get(module_name) is not None:
        watch.notify(module_name)
    else:
        _watches.append(watch)
        _take_place()
    return watch.cancel


def whenever_matched(matches: OnModule, callback: OnModule) -> Callable[[], None]:
    """Calls ``callback(name)`` now for the loaded modules, and then after each load."""
    watch = _Watch(matches, callback, None)
    _watches.append(watch)
    _take_place()
    for name in tuple(sys.modules):
        if isinstance(name, str) and watch.matches(name) and sys.modules.get(name) is not None:
            watch.notify(name)
    return watch.cancel


def supply(supplier: Any) -> Callable[[], None]:
    """Asks ``supplier`` before the other finders, until the function that is returned is called.

    It has a finder's ``find_spec``, and may have its ``find_distributions``.
    """
    _suppliers.append(supplier)
    _take_place()
    return lambda: _suppliers.remove(supplier)


def find_elsewhere(
    name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
) -> "ModuleSpec | None":
    """What the other finders make of a name."""
    search = (get_ident(), name)
    _searching.add(search)  # another package's hook may ask every finder too
    try:
        for finder in tuple(sys.meta_path):
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                return spec
    finally:
        _searching.discard(search)
    return None


def _take_place() -> None:
    # It stays for good: removing it would make an import on another thread skip the next finder.
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def import_failure(module_name: str) -> "str | None":
    """Imports a module, and says why if that fails."""
    try:
        __import__(module_name)
    except Exception as error:
        return one_line(error)
    return None


def one_line(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def warn(message: str) -> None:
    """A warning that cannot break the start-up or an import, even under ``-W error``."""
    import warnings

    try:
        warnings.warn(f"deform_compat: {message}", RuntimeWarning, stacklevel=2)
    except RuntimeWarning as warning:
        print(f"RuntimeWarning: {warning}", file=sys.stderr)


class _Watch:
    def __init__(self, matches: OnModule, callback: OnModule, forgive: "Forgive | None") -> None:
        self.matches, self.callback, self.forgive = matches, callback, forgive

    def cancel(self) -> None:
        if self in _watches:
            _watches.remove(self)

    def notify(self, name: str) -> None:
        try:
            self.callback(name)
        except Exception as error:
            warn(f"could not patch {name}: {type(error).__name__}: {error}")


def _watching(module_name: str) -> "list[_Watch]":
    return [watch for watch in tuple(_watches) if watch.matches(module_name)]


class _Finder:
    """Lets the suppliers and the other finders find a module, and wraps a watched one's loader."""

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if (get_ident(), name) in _searching:
            return None
        spec = None
        for supplier in tuple(_suppliers):
            spec = spec or supplier.find_spec(name, path)
        if _watching(name):
            spec = spec or find_elsewhere(name, path, target)
            if spec is not None and hasattr(spec.loader, "exec_module"):
                spec.loader = _Loader(name, spec.loader)  # type: ignore[assignment]
        return spec

    def find_distributions(self, context: Any = None) -> list[Any]:
        asked = [one for one in tuple(_suppliers) if hasattr(one, "find_distributions")]
        return [found for one in asked for found in one.find_distributions(context)]


class _Loader:
    """Watches end here and not in the finder, since a spec may be only a probe."""

    def __init__(self, name: str, real: Any) -> None:
        self._name = name
        self._real = real

    def __getattr__(self, attribute: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), attribute)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ is not None and module.__spec__.loader is self:  # type: ignore[comparison-overlap]
            module.__spec__.loader = module.__loader__ = self._real
        try:
            self._real.exec_module(module)
        except Exception as error:
            if not any(watch.forgive and watch.forgive(error) for watch in _watching(self._name)):
                raise
        for watch in _watching(self._name):
            if self._name in sys.modules and watch in _watches:  # a callback may cancel the next
                watch.notify(self._name)


_watches: "list[_Watch]" = []
_suppliers: list[Any] = []
_searching: set[tuple[int, str]] = set()
_FINDER = _Finder()
