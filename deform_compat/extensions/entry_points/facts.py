"""What an entry point declares of itself, beyond its signature."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable
from typing import NamedTuple, TypeVar

EntryPoint = Callable[..., object]
Table = dict[str, EntryPoint]  # By the name that an extension binds it under.

_EntryPointT = TypeVar("_EntryPointT", bound=EntryPoint)


class Kind(enum.Enum):
    FORWARD = enum.auto()  # The forward of someone's autograd function calls it.
    BACKWARD = enum.auto()  # The backward of that function calls it.
    APPLY = enum.auto()  # It replaces a whole autograd function.
    PLAIN = enum.auto()  # It has no gradient, so any code may call it.


class Facts(NamedTuple):
    """``entry_point`` describes the fields."""

    kind: Kind
    results: tuple[str, ...]
    tallies: tuple[str, ...]
    locations: tuple[str, ...]
    boxes: tuple[str, ...]
    is_compared: bool
    is_differentiable: bool


FACTS: dict[EntryPoint, Facts] = {}


def entry_point(
    kind: Kind,
    *,
    results: tuple[str, ...] = (),
    tallies: tuple[str, ...] = (),
    locations: tuple[str, ...] = (),
    boxes: tuple[str, ...] = (),
    is_compared: bool = True,
    is_differentiable: bool = True,
) -> Callable[[_EntryPointT], _EntryPointT]:
    """Records a function's facts in ``FACTS``, and leaves the function as it is.

    Args:
        kind: who calls it.
        results: the parameters that are buffers for its output or its gradients.
        tallies: the parameters that are buffers for counts, which only its own backward reads.
        locations: the parameters whose values run from 0 to 1 across an image.
        boxes: the parameters that hold boxes, for which random numbers will not do.
        is_compared: whether a real build must agree with it, or else lose its calls.
        is_differentiable: for a backward, whether autograd can differentiate it in turn.
    """
    facts = Facts(kind, results, tallies, locations, boxes, is_compared, is_differentiable)

    def record(function: _EntryPointT) -> _EntryPointT:
        parameters = inspect.signature(function).parameters
        for name in (*results, *tallies, *locations, *boxes):
            assert name in parameters, f"{function.__name__} has no parameter {name}"
        FACTS[function] = facts
        return function

    return record
