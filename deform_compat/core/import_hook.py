"""Runs a function once a module has loaded. The auto-patch uses it, so it imports only sys."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Forgive = Callable[[Exception], bool]


def when_imported(
    module_name: str, callback: "Callable[[], object]", forgive: "Forgive | None" = None
) -> "Callable[[], None]":
    """Calls ``callback()`` once: now if the module is loaded, or else right after it loads.

    A failure of the callback becomes a warning, since the import is somebody else's. If the module
    itself raises, ``forgive(error)`` may answer True to keep it as far as it ran.
    Returns a function that cancels the wait.
    """
    watch = _Watch(module_name, callback, forgive)
    if sys.modules.get(module_name) is not None:
        watch.notify()
    else:
        _watches.append(watch)
        if _FINDER not in sys.meta_path:
            sys.meta_path.insert(0, _FINDER)
    return watch.cancel


def warn(message: str) -> None:
    """A warning that cannot break the start-up or an import, even under ``-W error``."""
    import warnings

    try:
        warnings.warn(f"deform_compat: {message}", RuntimeWarning, stacklevel=2)
    except RuntimeWarning as warning:
        print(f"RuntimeWarning: {warning}", file=sys.stderr)


class _Watch:
    def __init__(
        self, module_name: str, callback: "Callable[[], object]", forgive: "Forgive | None"
    ) -> None:
        self.module_name = module_name
        self.callback = callback
        self.forgive = forgive

    def cancel(self) -> None:
        # The finder stays: removing it would make an import on another thread skip the next one.
        if self in _watches:
            _watches.remove(self)

    def notify(self) -> None:
        self.cancel()
        try:
            self.callback()
        except Exception as error:
            warn(f"could not patch {self.module_name}: {type(error).__name__}: {error}")


def _watching(module_name: str) -> "list[_Watch]":
    return [watch for watch in tuple(_watches) if watch.module_name == module_name]


class _Finder:
    """Lets the other finders find a watched module, and wraps their loader."""

    def __init__(self) -> None:
        self._searching: set[str] = set()  # another package's hook may ask every finder too

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if not _watches or name in self._searching or not _watching(name):
            return None
        self._searching.add(name)
        try:
            for finder in tuple(sys.meta_path):
                spec = (
                    finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                )
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(name, spec.loader)  # type: ignore[assignment]
                    return spec
        finally:
            self._searching.discard(name)
        return None


class _Loader:
    """Watches end here and not in the finder, since a spec may be only a probe."""

    def __init__(self, name: str, real: "Any") -> None:
        self._name = name
        self._real = real

    def __getattr__(self, attribute: str) -> "Any":
        return getattr(object.__getattribute__(self, "_real"), attribute)

    def exec_module(self, module: "ModuleType") -> None:
        if module.__spec__ is not None and module.__spec__.loader is self:  # type: ignore[comparison-overlap]
            module.__spec__.loader = module.__loader__ = self._real
        try:
            self._real.exec_module(module)
        except Exception as error:
            if not any(watch.forgive and watch.forgive(error) for watch in _watching(self._name)):
                raise
        # One at a time, since a callback may cancel the next.
        while self._name in sys.modules and (watches := _watching(self._name)):
            watches[0].notify()


_watches: "list[_Watch]" = []
_FINDER = _Finder()
