"""Runs a copy of their function where it can reach nothing that has a state or an effect.

It gets a few pure built-ins, the stand-ins for torch's functions, and copies of the plain Python
functions that it calls. Any other name ends the proof.
"""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from deform_compat.process.modules import code_inside, reader
from deform_compat.rebinding.proof import tensors
from deform_compat.rebinding.proof.opaque import Opaque, UnprovedError
from deform_compat.rebinding.proof.sizes import Size

_WRITES = "it stores something outside the function"
_CATCHES = "it has a `try` or a `with`"  # which could swallow the end of the proof
_FORBIDDEN_INSTRUCTIONS = {
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR"), _WRITES),
    **dict.fromkeys(("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"), _CATCHES),
    **dict.fromkeys(("MATCH_CLASS", "MATCH_SEQUENCE", "MATCH_MAPPING"), "it matches on a type"),
}
_PURE = (abs, all, any, bool, enumerate, float, len, list, map, max, min, range, reversed, slice)
_PURE += (sorted, sum, tuple, zip, torch.Tensor)  # type: ignore[assignment]
_CONSTANT_TYPES = (type(None), bool, int, float, str)


class Read(NamedTuple):
    """Something that their code looked up. The proof holds while ``again()`` is still ``found``."""

    again: Callable[[], object]
    found: object


class Sandbox:
    def __init__(self) -> None:
        self.names_read: list[Read] = []
        self.functions_read: list[Read] = []  # their code and defaults, which a reload replaces
        self._copies: dict[FunctionType, FunctionType] = {}

    def copy_of(self, function: FunctionType) -> FunctionType:
        if function in self._copies:
            return self._copies[function]
        if function.__closure__:
            raise UnprovedError(f"it calls `{function.__name__}`, which has a closure")
        for part in ("__code__", "__defaults__", "__kwdefaults__"):
            again = functools.partial(getattr, function, part)
            self.functions_read.append(Read(again, again()))
        _check_instructions(function.__code__)
        copy = FunctionType(function.__code__, Globals(self, function.__globals__))
        self._copies[function] = copy
        copy.__defaults__ = tuple(
            self.argument("a default", x) for x in function.__defaults__ or ()
        )
        copy.__kwdefaults__ = {
            name: self.argument("a default", default)
            for name, default in (function.__kwdefaults__ or {}).items()
        }
        return copy

    def argument(self, label: str, value: object) -> object:
        if type(value) in _CONSTANT_TYPES:
            return value
        if type(value) is FunctionType and not value.__closure__:
            return self._admitted(value, label, {})
        return Opaque(label)

    def look_up(self, path: str, namespace: dict[str, Any]) -> object:
        """``path`` is a global's name, perhaps with attributes."""
        again = reader(path, namespace)
        found = again()
        if callable(found) or issubclass(type(found), ModuleType):  # data ends the proof anyway
            self.names_read.append(Read(again, found))
        return self._admitted(found, path, namespace)

    def _admitted(self, found: Any, path: str, namespace: dict[str, Any]) -> object:
        if any(found is pure for pure in _PURE) or _is_torchs_dtype(found, path):
            return found
        if found is int or found is isinstance:
            return _int if found is int else _isinstance
        if _is_torchs_module(found):
            return _TorchModule(self, path, namespace)
        if stand_in := _stand_in_for(found):
            return stand_in
        if type(found) is FunctionType and not _is_torchs(found):
            return self.copy_of(found)
        raise UnprovedError(f"it {'calls' if callable(found) else 'reads'} `{path}`")

    def import_module(
        self, name: str, globals: object, locals: object, names: object, level: int
    ) -> object:
        """For an import inside a function. Without ``names``, Python wants the top package."""
        if level or not _is_torchs_module(sys.modules.get(name)):
            raise UnprovedError(f"it imports `{name}`")
        return _TorchModule(self, name if names else "torch", {"torch": torch})


class Globals(dict[str, object]):
    """A copy's. It starts empty, so that each name is seen as it is looked up."""

    def __init__(self, sandbox: Sandbox, real: dict[str, Any]) -> None:
        super().__init__(__builtins__={"__import__": sandbox.import_module})
        self._sandbox, self._real = sandbox, real

    def __missing__(self, name: str) -> object:
        self[name] = self._sandbox.look_up(name, self._real)
        return self[name]


class _TorchModule(Opaque):
    def __init__(self, sandbox: Sandbox, path: str, namespace: dict[str, Any]) -> None:
        super().__init__(f"`{path}`")
        self._sandbox, self._path, self._namespace = sandbox, path, namespace

    def __getattr__(self, attribute: str) -> object:  # type: ignore[override]
        vars(self)[attribute] = self._sandbox.look_up(f"{self._path}.{attribute}", self._namespace)
        return vars(self)[attribute]


def _check_instructions(code: CodeType) -> None:
    for instruction in dis.get_instructions(code):
        if instruction.opname in _FORBIDDEN_INSTRUCTIONS:
            raise UnprovedError(_FORBIDDEN_INSTRUCTIONS[instruction.opname])
    for inner in code_inside(code):
        _check_instructions(inner)


def _is_torchs_module(found: object) -> bool:
    return found is torch or found is torch.nn or found is torch.nn.functional


def _is_torchs_dtype(found: object, path: str) -> bool:
    """``torch.float32`` is a constant. A global that holds it is a flag."""
    return type(found) is torch.dtype and "." in path


def _is_torchs(function: FunctionType) -> bool:
    """By its globals, since a wrapper that someone has put in its place copies its names."""
    return str(function.__globals__.get("__name__")).partition(".")[0] == "torch"


def _stand_in_for(found: Any) -> Callable[..., object] | None:
    if type(found) is BuiltinFunctionType and found.__module__ == "torch":
        return tensors.FUNCTIONS.get(found.__name__)
    if type(found) is FunctionType and _is_torchs(found) and not found.__closure__:
        in_python = {"grid_sample": tensors.grid_sample, "split": tensors.StandIn.split}
        return in_python.get(found.__code__.co_name)  # type: ignore[return-value]
    return None


def _int(number: Any) -> object:
    return number if isinstance(number, Size) else int(number)


def _isinstance(value: object, types: Any) -> bool:
    types = tuple(
        int if one is _int else one for one in (types if type(types) is tuple else [types])
    )
    if not isinstance(value, Opaque):
        return isinstance(value, types)
    if value.real_type is None:
        value.refuse()
    return issubclass(value.real_type, types)
