"""What a view does to a tensor's axes.

An axis is a row of factors, outermost first. A factor is a symbol, or a count of things that are
told apart one by one: levels, points, or x and y. ``x.flatten(0, 1)`` turns the axes
``("batch",), ("heads",), (4,)`` into ``("batch", "heads"), (4,)``. An axis of length 1 is ``()``.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Union

from deform_compat.rebinding.proof import sizes
from deform_compat.rebinding.proof.opaque import UnprovedError
from deform_compat.rebinding.proof.sizes import Length, is_same

Factor = Union[str, int]
Axis = tuple[Factor, ...]

BATCH, QUERIES, HEADS, DEPTH = "batch", "queries", "heads", "depth"
PIXELS = "pixels"  # of several levels, one after another

_REGROUPED = "it lays a tensor out in another way"


def joined(factors: Iterable[Factor]) -> Axis:
    """Neighbouring counts become one, so that equal axes look the same."""
    axis: list[Factor] = []
    for factor in factors:
        last = axis[-1] if axis else None
        if isinstance(factor, int) and isinstance(last, int):
            axis[-1] = last * factor
        elif factor != 1:
            axis.append(factor)
    return tuple(axis)


def count_of(axis: Axis) -> int:
    """The product of its counts."""
    return math.prod(factor for factor in axis if isinstance(factor, int))


def is_counted(axis: Axis) -> bool:
    return all(isinstance(factor, int) for factor in axis)


def length_of(axis: Axis) -> Length:
    length: Length = count_of(axis)
    for factor in axis:
        if isinstance(factor, str):
            length = sizes.symbol(factor) * length
    return length


def regrouped(axes: Sequence[Axis], lengths: Sequence[Length]) -> list[Axis]:
    """As ``reshape`` does, if no symbol has to be cut in two."""
    factors = list(joined(factor for axis in axes for factor in axis))
    inferred = [place for place, one in enumerate(lengths) if type(one) is int and one == -1]
    if not inferred:
        found = [_take(factors, length) for length in lengths]
        if factors:
            raise UnprovedError(_REGROUPED)
        return found
    (place,) = inferred
    before = [_take(factors, length) for length in lengths[:place]]
    factors.reverse()
    after = [_take(factors, length)[::-1] for length in reversed(lengths[place + 1 :])]
    return [*before, joined(reversed(factors)), *reversed(after)]


def _take(factors: list[Factor], length: Length) -> Axis:
    """Removes an axis of this length from the start of ``factors``."""
    ((product, count),) = sizes.terms_of(length).items()
    symbols, axis = list(product), list[Factor]()
    while symbols or count > 1:
        factor = factors.pop(0)
        if isinstance(factor, str) and factor in symbols:
            symbols.remove(factor)
        elif isinstance(factor, int) and count % factor == 0:
            count //= factor
        elif isinstance(factor, int) and factor % count == 0 and not symbols:
            factors.insert(0, factor // count)
            factor, count = count, 1
        else:
            raise UnprovedError(_REGROUPED)
        axis.append(factor)
    return joined(axis)


def sliced(axis: Axis, start: Length, stop: Length) -> Axis:
    """Of an axis that has a symbol. A slice must be all of it, or just one level's pixels."""
    if is_same(start, 0) and is_same(stop, length_of(axis)):
        return axis
    level = len(sizes.terms_of(start))  # each earlier level adds a term
    follows_the_others = is_same(start, sum(sizes.area(earlier) for earlier in range(level)))
    if axis == (PIXELS,) and follows_the_others and is_same(stop, sizes.area(level) + start):
        return sizes.sides(level)
    raise UnprovedError("it takes only a part of a tensor")


def broadcast(first: Sequence[Axis], second: Sequence[Axis]) -> list[Axis]:
    rank = max(len(first), len(second))
    first, second = ([()] * (rank - len(axes)) + list(axes) for axes in (first, second))
    if any(one and other and one != other for one, other in zip(first, second)):
        raise UnprovedError("it combines tensors whose axes differ")
    return [one or other for one, other in zip(first, second)]
