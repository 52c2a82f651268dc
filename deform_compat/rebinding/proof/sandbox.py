"""Runs a copy of their function where it can reach nothing that has a state or an effect.

The copy gets a few pure built-ins, the stand-ins for torch's functions, and copies of the plain
Python functions that it calls. Any other name ends the proof.

Someone's object is told apart by ``is`` and ``type``, since ``==`` and ``isinstance`` may run its
code.
"""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any, NamedTuple, SupportsInt

import torch

from deform_compat.process.modules import Namespace, code_inside, is_module, reader
from deform_compat.rebinding.proof import functions
from deform_compat.rebinding.proof.opaque import Opaque, UnprovedError
from deform_compat.rebinding.proof.sizes import Length, Size

_STORES = "it stores something outside the function"
_CATCHES = "it has a `try` or a `with`"  # Either could swallow the error that ends the proof.
_MATCHES = "it matches on a type"  # It would see the type of a stand-in.
_FORBIDDEN_INSTRUCTIONS = {
    "STORE_GLOBAL": _STORES,
    "DELETE_GLOBAL": _STORES,
    "STORE_ATTR": _STORES,
    "DELETE_ATTR": _STORES,
    "PUSH_EXC_INFO": _CATCHES,
    "SETUP_FINALLY": _CATCHES,
    "SETUP_WITH": _CATCHES,
    "MATCH_CLASS": _MATCHES,
    "MATCH_SEQUENCE": _MATCHES,
    "MATCH_MAPPING": _MATCHES,
}
# Their code gets these as they are. It needs torch.Tensor for ``isinstance``.
_HARMLESS = (
    abs,
    all,
    any,
    bool,
    enumerate,
    float,
    len,
    list,
    map,
    max,
    min,
    range,
    reversed,
    slice,
    sorted,
    sum,
    tuple,
    zip,
    torch.Tensor,
)
_CONSTANT_TYPES = (type(None), bool, int, float, str)


class Read(NamedTuple):
    """Something that the proof looked up. The proof holds while ``again()`` is still ``found``."""

    again: Callable[[], object]
    found: object


class Sandbox:
    """Makes the copies for one proof, and records all that they read."""

    def __init__(self) -> None:
        self.names_read: list[Read] = []
        self.functions_read: list[Read] = []  # Their code and defaults, which a reload replaces.
        self._copies: dict[FunctionType, FunctionType] = {}

    def copy_of(self, function: FunctionType) -> FunctionType:
        """The same code, with guarded globals and defaults."""
        if function in self._copies:
            return self._copies[function]
        if function.__closure__:
            raise UnprovedError(f"it calls `{function.__name__}`, which has a closure")
        for attribute in ("__code__", "__defaults__", "__kwdefaults__"):
            again = functools.partial(getattr, function, attribute)
            self.functions_read.append(Read(again, found=again()))
        _check_instructions(function.__code__)

        copy = FunctionType(function.__code__, GuardedGlobals(self, function.__globals__))
        self._copies[function] = copy  # This comes first, since a default may lead back here.
        defaults = function.__defaults__ or ()
        copy.__defaults__ = tuple(self.argument("a default", default) for default in defaults)
        keyword_defaults = function.__kwdefaults__ or {}
        copy.__kwdefaults__ = {
            name: self.argument("a default", default) for name, default in keyword_defaults.items()
        }
        return copy

    def argument(self, label: str, value: object) -> object:
        """What their code gets for an option or a default."""
        if type(value) in _CONSTANT_TYPES:
            return value
        if type(value) is FunctionType and not value.__closure__:
            return self._admit(value, label, namespace={})
        return Opaque(label)

    def look_up(self, path: str, namespace: Namespace) -> object:
        """What their code gets for a global, or for a dotted name such as ``F.grid_sample``."""
        again = reader(path, namespace)
        found = again()
        # Data other than a dtype ends the proof whatever its value is, so it needs no watching.
        if callable(found) or is_module(found):
            self.names_read.append(Read(again, found))
        return self._admit(found, path, namespace)

    def import_module(
        self, name: str, globals: object, locals: object, fromlist: Sequence[str] | None, level: int
    ) -> object:
        """The sandbox's ``__import__``, for an import inside a function."""
        is_relative = level > 0
        if is_relative or not _is_torch_module(sys.modules.get(name)):
            raise UnprovedError(f"it imports `{name}`")
        path = name if fromlist else "torch"  # For ``import torch.nn``, Python wants ``torch``.
        return _TorchModule(self, path, {"torch": torch})

    def _admit(self, found: object, path: str, namespace: Namespace) -> object:
        """Gives the object itself or a stand-in for it, or ends the proof."""
        if any(found is harmless for harmless in _HARMLESS) or _is_constant_dtype(found, path):
            return found
        if found is int:
            return _int
        if found is isinstance:
            return _isinstance
        if _is_torch_module(found):
            return _TorchModule(self, path, namespace)
        stand_in = _stand_in_for(found)
        if stand_in is not None:
            return stand_in
        if type(found) is FunctionType and not _is_defined_in_torch(found):
            return self.copy_of(found)
        verb = "calls" if callable(found) else "reads"
        raise UnprovedError(f"it {verb} `{path}`")


class GuardedGlobals(dict[str, object]):
    """The globals of a copy. They start empty, so that the sandbox sees each name that is read."""

    def __init__(self, sandbox: Sandbox, real: Namespace) -> None:
        super().__init__(__builtins__={"__import__": sandbox.import_module})
        self._sandbox = sandbox
        self._real = real

    def __missing__(self, name: str) -> object:
        self[name] = self._sandbox.look_up(name, self._real)
        return self[name]


class _TorchModule(Opaque):
    """Stands for one of torch's modules, and asks the sandbox once for each attribute."""

    def __init__(self, sandbox: Sandbox, path: str, namespace: Namespace) -> None:
        super().__init__(f"`{path}`")
        self._sandbox = sandbox
        self._path = path
        self._namespace = namespace

    def __getattr__(self, attribute: str) -> object:  # type: ignore[override]
        admitted = self._sandbox.look_up(f"{self._path}.{attribute}", self._namespace)
        setattr(self, attribute, admitted)
        return admitted


def _check_instructions(code: CodeType) -> None:
    for instruction in dis.get_instructions(code):
        if instruction.opname in _FORBIDDEN_INSTRUCTIONS:
            raise UnprovedError(_FORBIDDEN_INSTRUCTIONS[instruction.opname])
    for inner in code_inside(code):
        _check_instructions(inner)


def _is_torch_module(found: object) -> bool:
    return found is torch or found is torch.nn or found is torch.nn.functional


def _is_constant_dtype(found: object, path: str) -> bool:
    """``torch.float32`` is a constant. A global that holds a dtype is a flag, and may change."""
    is_attribute_of_torch = "." in path  # Only torch's modules let their attributes be looked up.
    return type(found) is torch.dtype and is_attribute_of_torch


def _is_defined_in_torch(function: FunctionType) -> bool:
    """This goes by the globals, since someone's wrapper copies the ``__module__`` of torch's."""
    module_name = str(function.__globals__.get("__name__"))
    return module_name.partition(".")[0] == "torch"


def _stand_in_for(found: object) -> Callable[..., object] | None:
    if type(found) is BuiltinFunctionType and found.__module__ == "torch":
        return functions.FOR_BUILT_INS.get(found.__name__)
    if type(found) is FunctionType and _is_defined_in_torch(found) and not found.__closure__:
        return functions.FOR_PYTHON_FUNCTIONS.get(found.__code__.co_name)
    return None


def _int(number: Size | SupportsInt) -> Length:
    """The sandbox's ``int``, which leaves a size symbolic."""
    return number if isinstance(number, Size) else int(number)


def _isinstance(value: object, classinfo: Any) -> bool:
    """The sandbox's ``isinstance``, which answers for the object that a stand-in stands for."""
    given = classinfo if type(classinfo) is tuple else (classinfo,)
    classes = tuple(int if member is _int else member for member in given)
    if not isinstance(value, Opaque):
        return isinstance(value, classes)
    if value.real_type is None:
        value.refuse()
    return issubclass(value.real_type, classes)
