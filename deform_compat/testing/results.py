"""Takes whatever a model returns apart, into tensors and constants that can be compared."""

from __future__ import annotations

import enum
import itertools
import numbers
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Set
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

_CONSTANTS = (type(None), str, bytes, enum.Enum, range, type, ModuleType, BuiltinFunctionType)
_CONSTANTS += (numbers.Integral, np.bool_, np.dtype, torch.dtype, torch.device)  # type: ignore[assignment]
_MOST_YIELDED = 100_000


def leaves_of(value: Any, path: str, above: tuple[object, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each with its path. ``above`` has what ``value`` lies in, in case it refers back."""
    if any(value is outer for outer in above):
        return
    is_constant = isinstance(value, _CONSTANTS) or (
        type(value) is FunctionType and not value.__closure__
    )
    if is_constant or (isinstance(value, Tensor) and not value.is_nested):
        yield path, value
    elif isinstance(value, numbers.Complex):
        number = float(value) if isinstance(value, numbers.Real) else value
        yield path, _as_tensor(np.asarray(number))
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        yield path, _as_tensor(value)
    else:
        parts = list(_parts_of(value, path))
        yield f"length of {path}", len(parts)
        for key, part in parts:
            yield from leaves_of(part, f"{path}.{key}", (*above, value))


def _parts_of(value: Any, path: str) -> Iterator[tuple[object, object]]:
    if isinstance(value, Tensor):
        yield from enumerate(value.unbind())
    elif isinstance(value, np.ndarray):
        yield "items", value.tolist()
    elif isinstance(value, Iterator):
        yield from enumerate(_drained(value, path))
    elif isinstance(value, Set):
        yield from enumerate(sorted(value, key=repr))
    elif isinstance(value, (Mapping, list, tuple, deque)):
        yield from value.items() if isinstance(value, Mapping) else enumerate(value)
        attributes = getattr(value, "__dict__", {}).items()
        is_an_item = value.__contains__ if isinstance(value, Mapping) else lambda name: False
        yield from ((name, one) for name, one in attributes if not is_an_item(name))
    else:
        yield from _state_of(value, path)


def _state_of(value: Any, path: str) -> Iterator[tuple[object, object]]:
    """As pickle sees an object, which covers slots, and what C code holds."""
    try:
        # The last three parts may be left out.
        _, arguments, state, members, items = (*value.__reduce_ex__(4), None, None, None)[:5]
        if not isinstance(arguments, tuple):
            raise TypeError("it has only a name")
    except Exception as error:
        raise TypeError(
            f"the {path} is a {type(value).__name__}, which we cannot look into. Pass a function "
            f"that calls the model, and returns the tensors to compare."
        ) from error
    yield from ((f"argument {place}", one) for place, one in enumerate(arguments))
    for place, part in enumerate(state if type(state) is tuple else [state]):  # attributes, slots
        yield from part.items() if isinstance(part, dict) else [(f"state {place}", part)]
    yield from enumerate(members or ())
    yield from items or ()


def _drained(iterator: Iterable[object], path: str) -> list[object]:
    items = list(itertools.islice(iterator, _MOST_YIELDED + 1))
    if len(items) > _MOST_YIELDED:
        raise TypeError(f"the {path} yields over {_MOST_YIELDED} items, which we cannot compare")
    return items


def _as_tensor(array: Any) -> Tensor:
    """Not ``from_numpy``, which torch 2.1 lacks beside NumPy 2."""
    wide = {"f": (np.float64, torch.float64), "c": (np.complex128, torch.complex128)}
    numpys, torchs = wide.get(array.dtype.kind, (np.int64, torch.int64))
    if not array.size:
        return torch.empty(array.shape, dtype=torchs)
    data = bytearray(array.astype(numpys).tobytes())
    return torch.frombuffer(data, dtype=torchs).view(array.shape)
