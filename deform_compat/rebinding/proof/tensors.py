"""The stand-in for a tensor. It has only those of torch's methods that attention needs.

Their code can reach every attribute, so a helper here must not have the name of a tensor's method.
A ``dim`` is an axis as their code gives it, and may be negative. A ``place`` is never negative.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from deform_compat.rebinding.proof import elements
from deform_compat.rebinding.proof.axes import (
    Axis,
    broadcast,
    count_of,
    flattened,
    is_counted,
    joined,
    length_of,
    reshaped,
    sliced,
)
from deform_compat.rebinding.proof.opaque import Device, Opaque, ReadOnlyList, UnprovedError
from deform_compat.rebinding.proof.sizes import Length

_Member = TypeVar("_Member")


class Placement(NamedTuple):
    """What all the tensors of one proof have in common."""

    device: Device
    dtype: torch.dtype | None  # None if the tensors' dtypes differ, or autocast may change one.


class StandIn(Opaque):
    """``contents`` is an array with as many axes, in which each symbol counts as 1.

    For weights of the shape [batch, queries, heads, 3, 4], its shape is (1, 1, 1, 3, 4).
    """

    def __init__(self, axes: Sequence[Axis], contents: object, placement: Placement) -> None:
        """``contents`` has the elements in order: an array of any shape, a list, or just one."""
        super().__init__("a tensor", torch.Tensor)
        self.axes = list(axes)
        counts = [count_of(axis) for axis in axes]
        self.contents: NDArray[np.object_] = np.asarray(contents, dtype=object).reshape(counts)
        self.placement = placement

    def derived(self, axes: Sequence[Axis], contents: object) -> StandIn:
        """Another tensor of the same proof."""
        return StandIn(axes, contents, self.placement)

    def place_of(self, dim: int, new_axes: int = 0) -> int:
        places = range(len(self.axes) + new_axes)
        return places[dim]  # This raises for a dim that is out of range, as torch does.

    def counted_place_of(self, dim: int) -> int:
        """For a step that treats an axis's entries one by one, which a symbol does not allow."""
        if not is_counted(self.axes[dim]):
            raise UnprovedError("it works along another axis than that of the levels or points")
        return self.place_of(dim)

    # Questions.

    @property
    def shape(self) -> tuple[Length, ...]:
        return tuple(length_of(axis) for axis in self.axes)

    def size(self, dim: int | None = None) -> Length | tuple[Length, ...]:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return len(self.axes)

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def device(self) -> Device:
        return self.placement.device

    @property
    def dtype(self) -> torch.dtype:
        if self.placement.dtype is None:
            raise UnprovedError("it depends on a dtype, and the call mixes several")
        return self.placement.dtype

    # Conversions, which must change nothing.

    def contiguous(self) -> StandIn:
        return self

    def clone(self) -> StandIn:
        return self

    def to(self, target: object = None, dtype: object = None) -> StandIn:
        for wanted in (target, dtype):
            if wanted is not None and wanted is not self.device and wanted is not self.dtype:
                raise UnprovedError("it computes in a dtype of its own")
        return self

    def float(self) -> StandIn:
        return self.to(torch.float32)

    def type_as(self, other: StandIn) -> StandIn:
        return self.to(other.dtype)

    # Views.

    def reshape(self, *shape: Length | Sequence[Length]) -> StandIn:
        lengths: list[Length] = _listed(shape)
        return self.derived(reshaped(self.axes, lengths), self.contents)

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> StandIn:
        start = self.place_of(start_dim)
        stop = self.place_of(end_dim) + 1
        merged = flattened(self.axes[start:stop])
        return self.derived([*self.axes[:start], merged, *self.axes[stop:]], self.contents)

    def unflatten(self, dim: int, sizes: Sequence[Length]) -> StandIn:
        place = self.place_of(dim)
        parts = reshaped([self.axes[place]], list(sizes))
        return self.derived([*self.axes[:place], *parts, *self.axes[place + 1 :]], self.contents)

    def permute(self, *dims: int | Sequence[int]) -> StandIn:
        order = [self.place_of(dim) for dim in _listed(dims)]
        return self.derived([self.axes[place] for place in order], self.contents.transpose(order))

    def transpose(self, dim0: int, dim1: int) -> StandIn:
        order = list(range(len(self.axes)))
        order[dim0], order[dim1] = order[dim1], order[dim0]
        return self.permute(order)

    def unsqueeze(self, dim: int) -> StandIn:
        place = self.place_of(dim, new_axes=1)
        return self.derived([*self.axes[:place], (), *self.axes[place:]], self.contents)

    def squeeze(self, dim: int) -> StandIn:
        has_length_one = self.axes[self.counted_place_of(dim)] == ()
        return self.select(dim, 0) if has_length_one else self

    def select(self, dim: int, index: int) -> StandIn:
        place = self.counted_place_of(dim)
        others = [*self.axes[:place], *self.axes[place + 1 :]]
        return self.derived(others, self.contents.take(index, axis=place))

    def unbind(self, dim: int = 0) -> tuple[StandIn, ...]:
        count = count_of(self.axes[self.counted_place_of(dim)])
        return tuple(self.select(dim, index) for index in range(count))

    def __iter__(self) -> Iterator[StandIn]:
        return iter(self.unbind())

    def part(self, dim: int, bounds: slice) -> StandIn:
        """A slice along one axis."""
        place = self.place_of(dim)
        axes = list(self.axes)
        contents = self.contents
        if is_counted(axes[place]):
            earlier_axes = [slice(None)] * place
            contents = contents[(*earlier_axes, bounds)]
            axes[place] = joined([contents.shape[place]])
        elif bounds.step is None:
            start = 0 if bounds.start is None else bounds.start
            stop = length_of(axes[place]) if bounds.stop is None else bounds.stop
            axes[place] = sliced(axes[place], start, stop)
        else:
            raise UnprovedError("it takes only a part of a tensor")
        return self.derived(axes, contents)

    def split(self, split_size: int | Sequence[Length], dim: int = 0) -> tuple[StandIn, ...]:
        lengths: Sequence[Length]
        if type(split_size) is int:
            count = count_of(self.axes[self.counted_place_of(dim)])
            lengths = [split_size for _ in range(0, count, split_size)]
        else:
            lengths = split_size  # type: ignore[assignment]
        parts = []
        start: Length = 0
        for length in lengths:
            stop = start + length
            parts.append(self.part(dim, slice(start, stop)))
            start = stop
        return tuple(parts)

    def __getitem__(self, key: object) -> StandIn:
        indices = key if isinstance(key, tuple) else (key,)
        of_existing_axes = [index for index in indices if index is not None and index is not ...]
        result = self
        place = 0  # The axis of the result that the next index applies to.
        for index in indices:
            if index is ...:
                place += len(self.axes) - len(of_existing_axes)
            elif index is None:
                result = result.unsqueeze(place)
                place += 1
            elif isinstance(index, slice):
                result = result.part(place, index)
                place += 1
            elif type(index) is int:
                result = result.select(place, index)
            else:
                raise UnprovedError("it picks elements of a tensor")
        return result

    # Arithmetic.

    def combined(self, other: object, rule: Callable[[object, object], object]) -> StandIn:
        """Applies ``rule`` to each element, and to the number or the other tensor's element."""
        elementwise = np.frompyfunc(rule, 2, 1)  # It has two inputs and one output.
        if isinstance(other, StandIn):
            axes = broadcast(self.axes, other.axes)
            return self.derived(axes, elementwise(self.contents, other.contents))
        if type(other) is int or type(other) is float:
            return self.derived(self.axes, elementwise(self.contents, other))
        raise UnprovedError("it has a term of its own")

    def mul(self, other: object) -> StandIn:
        return self.combined(other, elements.times)

    def add(self, other: object) -> StandIn:
        return self.combined(other, elements.plus)

    def sub(self, other: builtins.float) -> StandIn:
        return self.add(-other)

    __mul__ = __rmul__ = mul
    __add__ = __radd__ = add
    __sub__ = sub

    def sum(self, dim: int | Sequence[int], keepdim: bool = False) -> StandIn:
        dims = [dim] if isinstance(dim, int) else dim
        summed = sorted(self.counted_place_of(summed_dim) for summed_dim in dims)
        if not summed:  # torch then sums over all the axes.
            raise UnprovedError("it has a sum of its own")
        kept = [place for place in range(len(self.axes)) if place not in summed]
        # The summed axes become one last axis, so that each row gives one total.
        contents = self.permute([*kept, *summed]).flatten(len(kept)).contents
        rows = contents.reshape(-1, contents.shape[-1])
        totals = [elements.total(row) for row in rows]
        if keepdim:
            axes = [() if place in summed else axis for place, axis in enumerate(self.axes)]
        else:
            axes = [self.axes[place] for place in kept]
        return self.derived(axes, totals)


def _listed(arguments: Sequence[_Member | Sequence[_Member]]) -> list[_Member]:
    """torch takes lengths and axes one by one, or all in one sequence."""
    first, *others = arguments
    is_one_sequence = isinstance(first, (list, tuple, ReadOnlyList)) and not others
    return list(first if is_one_sequence else arguments)  # type: ignore[arg-type]
