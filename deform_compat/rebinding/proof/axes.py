"""What a view does to a tensor's axes.

An axis is a row of *factors*, outermost first, whose product is its length. A factor is a *symbol*,
or a *count* of things that are told apart one by one: levels, points, or x and y. An axis of length
1 has no factors. For example:

    x                  ("batch",), ("heads",), (4,)
    x.flatten(0, 1)    ("batch", "heads"), (4,)
    x.unsqueeze(0)     (), ("batch",), ("heads",), (4,)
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

BATCH = "batch"
QUERIES = "queries"
HEADS = "heads"
DEPTH = "depth"  # The channels of one head.
PIXELS = "pixels"  # Those of several levels, one level after another.

_ANOTHER_LAYOUT = "it lays a tensor out in another way"


def joined(factors: Iterable[Factor]) -> Axis:
    """The axis with these factors. Neighbouring counts become one, so equal axes look the same."""
    axis: list[Factor] = []
    for factor in factors:
        last = axis[-1] if axis else None
        if isinstance(factor, int) and isinstance(last, int):
            axis[-1] = last * factor
        elif factor != 1:
            axis.append(factor)
    return tuple(axis)


def flattened(axes: Iterable[Axis]) -> Axis:
    return joined(factor for axis in axes for factor in axis)


def count_of(axis: Axis) -> int:
    """The product of the axis's counts, without its symbols."""
    return math.prod(factor for factor in axis if isinstance(factor, int))


def is_counted(axis: Axis) -> bool:
    """Whether the axis has no symbol."""
    return all(isinstance(factor, int) for factor in axis)


def length_of(axis: Axis) -> Length:
    length: Length = count_of(axis)
    for factor in axis:
        if isinstance(factor, str):
            length = sizes.symbol(factor) * length
    return length


def reshaped(axes: Sequence[Axis], lengths: Sequence[Length]) -> list[Axis]:
    """The axes after a ``reshape``, which may regroup the factors but not cut a symbol in two."""
    factors = list(flattened(axes))
    inferred = [place for place, length in enumerate(lengths) if _is_inferred(length)]
    if not inferred:
        new_axes = [_pop_axis(factors, length) for length in lengths]
        if factors:
            raise UnprovedError(_ANOTHER_LAYOUT)
        return new_axes

    # The other axes are taken from the two ends, and the inferred one gets the factors between.
    (place,) = inferred
    before = [_pop_axis(factors, length) for length in lengths[:place]]
    after: list[Axis] = []
    for length in reversed(lengths[place + 1 :]):
        after.insert(0, _pop_last_axis(factors, length))
    return [*before, joined(factors), *after]


def _is_inferred(length: Length) -> bool:
    return type(length) is int and length == -1


def _pop_axis(factors: list[Factor], length: Length) -> Axis:
    """Removes an axis of this length from the start of ``factors``."""
    terms = sizes.terms_of(length)
    (product,) = terms  # An axis is one product, so a sum of several ends the proof.
    missing_symbols = list(product)
    missing_count = terms[product]
    axis: list[Factor] = []
    while missing_symbols or missing_count > 1:
        factor = factors.pop(0)
        if isinstance(factor, str) and factor in missing_symbols:
            missing_symbols.remove(factor)
            axis.append(factor)
        elif isinstance(factor, int) and missing_count % factor == 0:
            missing_count //= factor
            axis.append(factor)
        elif isinstance(factor, int) and factor % missing_count == 0 and not missing_symbols:
            # The count is cut in two, as when 12 points become 3 levels of 4.
            axis.append(missing_count)
            factors.insert(0, factor // missing_count)
            break
        else:
            raise UnprovedError(_ANOTHER_LAYOUT)
    return joined(axis)


def _pop_last_axis(factors: list[Factor], length: Length) -> Axis:
    """Removes an axis of this length from the end of ``factors``."""
    factors.reverse()
    backwards = _pop_axis(factors, length)
    factors.reverse()
    return tuple(reversed(backwards))


def sliced(axis: Axis, start: Length, stop: Length) -> Axis:
    """A slice of an axis that has a symbol. It must be the whole axis, or one level's pixels."""
    if is_same(start, 0) and is_same(stop, length_of(axis)):
        return axis
    level = len(sizes.terms_of(start))  # Each earlier level adds one term to the start.
    earlier_pixels = sum(sizes.area(earlier) for earlier in range(level))
    starts_a_level = is_same(start, earlier_pixels) and axis == (PIXELS,)
    if starts_a_level and is_same(stop, sizes.area(level) + start):
        return sizes.sides(level)
    raise UnprovedError("it takes only a part of a tensor")


def broadcast(first: Sequence[Axis], second: Sequence[Axis]) -> list[Axis]:
    rank = max(len(first), len(second))
    axes = []
    for left, right in zip(_padded(first, rank), _padded(second, rank)):
        if left == ():
            axes.append(right)
        elif right in ((), left):
            axes.append(left)
        else:
            raise UnprovedError("it combines tensors whose axes differ")
    return axes


def _padded(axes: Sequence[Axis], rank: int) -> list[Axis]:
    """With axes of length 1 in front."""
    padding: list[Axis] = [()] * (rank - len(axes))
    return [*padding, *axes]
