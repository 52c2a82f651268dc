"""Takes whatever a model returns apart, into leaves: tensors and constants that can be compared."""

from __future__ import annotations

import enum
import itertools
import numbers
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Set
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deform_compat.testing.reachable import Found, Item

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Values of these types are compared with ``==``.
_CONSTANT_TYPES = (
    type(None),
    str,
    bytes,
    enum.Enum,
    range,
    type,
    ModuleType,
    BuiltinFunctionType,
    numbers.Integral,
    np.bool_,
    np.dtype,
    torch.dtype,
    torch.device,
)
_NUMERIC_KINDS = "biufc"  # NumPy's letters for bool, signed, unsigned, float and complex.
_MOST_YIELDED = 100_000
_PICKLE_PROTOCOL = 4


class _Reduced(NamedTuple):
    """What ``__reduce_ex__`` gives. It may stop after the arguments."""

    constructor: object
    arguments: tuple[object, ...]
    state: object = None
    members: Iterable[object] | None = None
    items: Iterable[Item] | None = None
    state_setter: object = None


def leaves_of(value: object, path: str, containers: tuple[object, ...] = ()) -> Iterator[Found]:
    """``containers`` are those that ``value`` lies in. It may refer back to one of them."""
    if any(value is container for container in containers):
        return
    if _is_constant(value) or (isinstance(value, Tensor) and not value.is_nested):
        yield Found(path, value)
    elif isinstance(value, numbers.Complex):  # Floats are among these, and get a tolerance.
        number = float(value) if isinstance(value, numbers.Real) else value
        yield Found(path, _as_tensor(np.asarray(number)))
    elif isinstance(value, np.ndarray) and value.dtype.kind in _NUMERIC_KINDS:
        yield Found(path, _as_tensor(value))
    else:
        parts = list(_parts_of(value, path))
        yield Found(f"length of {path}", len(parts))
        for key, part in parts:
            yield from leaves_of(part, f"{path}.{key}", (*containers, value))


def _is_constant(value: object) -> bool:
    if isinstance(value, FunctionType):
        return not value.__closure__  # A closure may hold results.
    return isinstance(value, _CONSTANT_TYPES)


def _parts_of(value: object, path: str) -> Iterator[Item]:
    if isinstance(value, Tensor):  # It is a nested one.
        yield from enumerate(value.unbind())
    elif isinstance(value, np.ndarray):  # It holds objects or text.
        yield "items", value.tolist()
    elif isinstance(value, Iterator):
        yield from enumerate(_drained(value, path))
    elif isinstance(value, Set):
        yield from enumerate(sorted(value, key=repr))
    elif isinstance(value, Mapping):
        yield from value.items()
        # A subclass may have attributes too. Those of a model's output often repeat its items.
        for name, attribute in getattr(value, "__dict__", {}).items():
            if name not in value:
                yield name, attribute
    elif isinstance(value, (list, tuple, deque)):
        yield from enumerate(value)
        yield from getattr(value, "__dict__", {}).items()
    else:
        yield from _pickled_parts_of(value, path)


def _pickled_parts_of(value: object, path: str) -> Iterator[Item]:
    """Looks into an object as pickle does, which covers slots and what C code holds."""
    reduced = _reduce(value, path)
    for place, argument in enumerate(reduced.arguments):
        yield f"argument {place}", argument
    # An object with slots has two states: its attributes, and then its slots.
    states = reduced.state if type(reduced.state) is tuple else (reduced.state,)
    for place, state in enumerate(states):
        if isinstance(state, dict):
            yield from state.items()
        else:
            yield f"state {place}", state
    yield from enumerate(reduced.members or ())
    yield from reduced.items or ()


def _reduce(value: object, path: str) -> _Reduced:
    try:
        answer = value.__reduce_ex__(_PICKLE_PROTOCOL)
        reduced = None if isinstance(answer, str) else _Reduced(*answer)
        if reduced is None or not isinstance(reduced.arguments, tuple):
            raise TypeError("it has only a name")
        return reduced
    except Exception as error:
        raise TypeError(
            f"the {path} is a {type(value).__name__}, which we cannot look into. Pass a function "
            f"that calls the model, and returns the tensors to compare."
        ) from error


def _drained(iterator: Iterator[object], path: str) -> list[object]:
    items = list(itertools.islice(iterator, _MOST_YIELDED + 1))
    if len(items) > _MOST_YIELDED:
        raise TypeError(f"the {path} yields over {_MOST_YIELDED} items, which we cannot compare")
    return items


def _as_tensor(array: NDArray[np.generic]) -> Tensor:
    """A copy in the widest dtype of the array's kind."""
    if array.dtype.kind == "f":
        return _from_numpy(array.astype(np.float64), torch.float64)
    if array.dtype.kind == "c":
        return _from_numpy(array.astype(np.complex128), torch.complex128)
    return _from_numpy(array.astype(np.int64), torch.int64)


def _from_numpy(array: NDArray[np.generic], dtype: torch.dtype) -> Tensor:
    """It goes through bytes, because torch 2.1 has no ``from_numpy`` beside NumPy 2."""
    if array.size == 0:
        return torch.empty(array.shape, dtype=dtype)
    return torch.frombuffer(bytearray(array.tobytes()), dtype=dtype).view(array.shape)
