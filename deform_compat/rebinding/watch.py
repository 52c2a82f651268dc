"""Notices code that may be rebound, in whatever module. It imports no torch.

It reads a module's source before that loads, and lets one that mentions nothing known load
untouched. Code that is never imported, such as a script's or a notebook's, is seen when it defines
a layer class or an autograd function, and at each ``patch()``.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import FunctionType
from typing import Any

from deform_compat.names import ATTENTION_COPIES, ENTRY_POINTS, OTHER_ENTRY_POINTS
from deform_compat.process import modules
from deform_compat.process.import_hook import supply, warn, when_imported, whenever_matched
from deform_compat.settings import state

Names = dict[str, Any]  # a module's globals

_MARKS = {name.partition(".")[0].encode() for name in (*ATTENTION_COPIES, *ENTRY_POINTS)}
_UNRELATED = {"deform_compat", "numpy", "scipy", "sympy", "torch", "torchvision", "triton"}
_UNRELATED |= getattr(sys, "stdlib_module_names", set())
_related: dict[str, bool] = {}
_armed: list[_Watch] = []


def arm_reader() -> Callable[[], None]:
    return supply(_Reader())


def arm_for_fast() -> Callable[[], None]:
    return _AttentionWatch().arm()


def arm_for_extensions() -> Callable[[], None]:
    return _FunctionWatch().arm()


def look_at_the_script() -> None:
    """It may have defined more since the watches were armed."""
    for watch in _armed:
        watch.on_module("__main__")


class _Watch:
    """Looks at what is loaded, and at the rest as it comes."""

    base_class: tuple[str, str]  # the module and the name of the class whose subclasses it sees

    def __init__(self) -> None:
        self.undo = ExitStack()

    def look_at_all(self) -> None:
        raise NotImplementedError

    def look_at_module(self, names: Names) -> None:
        raise NotImplementedError

    def look_at_class(self, new_class: type, names: Names) -> None:
        raise NotImplementedError

    def arm(self) -> Callable[[], None]:
        """Returns the undo."""
        _armed.append(self)
        self.undo.callback(whenever_matched(lambda name: _related.get(name, False), self.on_module))
        self.undo.callback(when_imported("torch", self._watch_classes))
        self.look_at_all()
        for names in modules.all_globals():
            if _is_loading(names) and _mentions_us(names["__spec__"]):
                _after_loading(names["__spec__"], self.on_module)
        return self._disarm

    def on_module(self, name: str) -> None:
        self._safely(name, self.look_at_module, modules.globals_of(sys.modules.get(name)))

    def _on_class(self, new_class: type) -> None:
        if (names := _globals_of_its_methods(new_class)) is None:
            return
        name = str(names.get("__name__"))
        is_seen_once_loaded = _related.get(name) and _is_loading(names)
        if not is_seen_once_loaded and name.partition(".")[0] not in _UNRELATED:
            self._safely(name, self.look_at_class, new_class, names)

    def _safely(self, name: object, look: Callable[..., None], *arguments: object) -> None:
        try:
            if self in _armed:
                look(*arguments)
        except Exception as error:  # the import or the class is somebody else's
            warn(f"could not patch {name}: {type(error).__name__}: {error}")

    def _watch_classes(self) -> None:
        module, name = self.base_class
        _after_subclassing(getattr(sys.modules[module], name), self._on_class, self.undo)

    def _disarm(self) -> None:
        _armed.remove(self)
        self.undo.close()


class _AttentionWatch(_Watch):
    base_class = ("torch.nn", "Module")

    def look_at_all(self) -> None:
        for names in modules.all_globals():
            self._safely(names.get("__name__"), self.look_at_module, names)

    def look_at_module(self, names: Names) -> None:
        for name, function in modules.attention_copies(names):
            from deform_compat.rebinding import attention

            attention.rebind(name, function, self.undo)

    def look_at_class(self, new_class: type, names: Names) -> None:
        self.look_at_module(names)
        self.look_at_module({new_class.__name__: new_class})  # it is not among the globals yet


class _FunctionWatch(_Watch):
    base_class = ("torch.autograd", "Function")

    def look_at_all(self) -> None:
        self.on_module("__main__")
        state.on_extension_forward = self._on_extension_forward
        self.undo.callback(setattr, state, "on_extension_forward", None)

    def _on_extension_forward(self) -> None:
        self._safely("an autograd function", self._rebind_the_caller)

    def _rebind_the_caller(self) -> None:
        from deform_compat.rebinding import autograd_functions

        autograd_functions.rebind_the_caller(self.undo)

    def look_at_module(self, names: Names) -> None:
        self._rebind(modules.autograd_functions())

    def look_at_class(self, new_class: type, names: Names) -> None:
        self._rebind([new_class])

    def _rebind(self, functions: Sequence[type]) -> None:
        known = (*ENTRY_POINTS, *OTHER_ENTRY_POINTS)
        if callers := [one for one in functions if modules.calls_an_entry_point(one, known)]:
            from deform_compat.rebinding import autograd_functions

            autograd_functions.rebind(callers, self.undo)


class _Reader:
    """A finder that finds nothing itself."""

    def find_spec(self, name: str, path: Sequence[str] | None) -> None:
        if name.partition(".")[0] not in _UNRELATED:
            _related[name] = _mentions_us(PathFinder.find_spec(name, path))


def _mentions_us(spec: ModuleSpec | None) -> bool:
    if spec is not None and spec.origin and spec.origin.endswith(".py"):
        with suppress(OSError), open(spec.origin, "rb", buffering=0) as file:
            source = file.read()
            return (b"eform" in source or b"dcn" in source) and any(m in source for m in _MARKS)
    return False


def _is_loading(names: Names) -> bool:
    spec = names.get("__spec__")
    return isinstance(spec, ModuleSpec) and bool(vars(spec).get("_initializing"))


def _globals_of_its_methods(new_class: type) -> Names | None:
    for name in ("forward", "__init__"):
        method = vars(new_class).get(name)
        method = modules.unwrapped(method.__func__ if type(method) is staticmethod else method)
        if type(method) is FunctionType:
            return method.__globals__
    return None


def _after_subclassing(base: Any, callback: Callable[[type], None], undo: ExitStack) -> None:
    """It runs once for a class and keeps nothing of it. Making or calling a layer is untouched."""
    earlier = vars(base).get("__init_subclass__")

    def __init_subclass__(cls: Any, /, **options: Any) -> None:
        if earlier is None:
            super(base, cls).__init_subclass__(**options)
        else:
            earlier.__get__(None, cls)(**options)
        callback(cls)

    base.__init_subclass__ = ours = classmethod(__init_subclass__)
    undo.callback(modules.restore_in_class, base, "__init_subclass__", ours, earlier)


def _after_loading(spec: ModuleSpec, callback: Callable[[str], None]) -> None:
    """For a module whose own ``import torch`` woke us. importlib marks its spec when it is done."""
    real = type(spec)

    def set_attribute(self: ModuleSpec, name: str, value: object) -> None:
        if name == "_initializing":
            object.__setattr__(self, "__class__", real)
            callback(self.name)
        real.__setattr__(self, name, value)

    watched = type("ModuleSpec", (real,), {"__setattr__": set_attribute})
    object.__setattr__(spec, "__class__", watched)
