"""Notices code that may be rebound, in whatever module. It imports no torch.

It reads a module's source before that loads, and lets one that mentions nothing known load
untouched. Code that is never imported, such as a script's or a notebook's, is seen once it makes
a layer.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from deform_compat.names import ATTENTION_COPIES, ENTRY_POINTS
from deform_compat.process import modules
from deform_compat.process.import_hook import supply, warn, when_imported, whenever_matched

Look = Callable[["dict[str, Any]", ExitStack], None]

_MARKS = {name.partition(".")[0].encode() for name in (*ATTENTION_COPIES, *ENTRY_POINTS)}
_UNRELATED = {"deform_compat", "numpy", "scipy", "sympy", "torch", "torchvision", "triton"}
_UNRELATED |= getattr(sys, "stdlib_module_names", set())
_related: dict[str, bool] = {}


def arm_reader() -> Callable[[], None]:
    return supply(_Reader())


def arm_for_fast() -> Callable[[], None]:
    def look(names: dict[str, Any], undo: ExitStack) -> None:
        for name, function in modules.attention_copies(names):
            from deform_compat.rebinding import attention

            attention.rebind(name, function, undo)

    return _arm(look, modules.all_globals())


def arm_for_extensions() -> Callable[[], None]:
    def look(_: dict[str, Any], undo: ExitStack) -> None:
        if any(modules.callers_of_extensions()):
            from deform_compat.rebinding import guards

            guards.rebind_all(undo)

    return _arm(look, [{}])


def _arm(look: Look, loaded: list[dict[str, Any]]) -> Callable[[], None]:
    """Looks at what is loaded, and at the rest as it comes. Returns the undo."""
    undo, seen, is_on = ExitStack(), set[type](), [True]

    def look_at(names: dict[str, Any]) -> None:
        try:
            if is_on:
                look(names, undo)
        except Exception as error:  # the import or the layer is somebody else's
            warn(f"could not patch {names.get('__name__')}: {type(error).__name__}: {error}")

    def on_module(name: str) -> None:
        look_at(modules.globals_of(sys.modules.get(name)))

    def on_layer(parent: object, name: str, layer: object) -> None:
        for kind in {type(parent), type(layer)} - seen:
            seen.add(kind)
            if kind.__module__.partition(".")[0] not in _UNRELATED:
                forward = modules.unwrapped(getattr(kind, "forward", None))
                look_at(getattr(forward, "__globals__", {}))

    def watch_layers() -> None:
        register = sys.modules["torch.nn.modules.module"].register_module_module_registration_hook
        undo.callback(register(on_layer).remove)

    undo.callback(whenever_matched(lambda name: _related.get(name, False), on_module))
    undo.callback(when_imported("torch", watch_layers))
    for names in loaded:
        look_at(names)
    for names in modules.all_globals():
        spec = names.get("__spec__")
        if isinstance(spec, ModuleSpec) and vars(spec).get("_initializing") and _mentions_us(spec):
            _after_loading(spec, on_module)
    return lambda: is_on.clear() or undo.close()  # type: ignore[func-returns-value]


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
