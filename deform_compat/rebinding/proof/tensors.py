"""The stand-in for a tensor, with those of torch's methods and functions that attention needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from deform_compat.rebinding.proof import elements, sizes
from deform_compat.rebinding.proof.axes import (
    Axis,
    broadcast,
    count_of,
    is_counted,
    joined,
    length_of,
    regrouped,
    sliced,
)
from deform_compat.rebinding.proof.opaque import Device, Opaque, ReadOnlyList, UnprovedError
from deform_compat.rebinding.proof.sizes import Length


class Placement(NamedTuple):
    """What all the tensors of one proof have in common."""

    device: Device
    dtype: torch.dtype | None  # None if they differ, or autocast may change one


class StandIn(Opaque):
    """``contents`` has an element for each combination of the axes' counts."""

    def __init__(self, axes: Sequence[Axis], contents: Any, placement: Placement) -> None:
        super().__init__("a tensor", torch.Tensor)
        self.axes = list(axes)
        counts = [count_of(axis) for axis in axes]
        self.contents: NDArray[np.object_] = np.asarray(contents, dtype=object).reshape(counts)
        self.placement = placement

    def derived(self, axes: Sequence[Axis], contents: Any) -> StandIn:
        return StandIn(axes, contents, self.placement)

    def place_of(self, dim: int, new_axes: int = 0) -> int:
        return range(len(self.axes) + new_axes)[dim]

    def counted_place_of(self, dim: int) -> int:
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

    ndim = property(dim)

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

    clone = contiguous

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

    def reshape(self, *shape: Any) -> StandIn:
        return self.derived(regrouped(self.axes, _listed(shape)), self.contents)

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> StandIn:
        start, stop = self.place_of(start_dim), self.place_of(end_dim) + 1
        merged = joined(factor for axis in self.axes[start:stop] for factor in axis)
        return self.derived([*self.axes[:start], merged, *self.axes[stop:]], self.contents)

    def unflatten(self, dim: int, sizes: Sequence[Length]) -> StandIn:
        place = self.place_of(dim)
        parts = regrouped([self.axes[place]], list(sizes))
        return self.derived([*self.axes[:place], *parts, *self.axes[place + 1 :]], self.contents)

    def permute(self, *dims: Any) -> StandIn:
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
        return self if self.axes[self.counted_place_of(dim)] else self.select(dim, 0)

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
        axes, contents, place = list(self.axes), self.contents, self.place_of(dim)
        if is_counted(axes[place]):
            contents = contents[(slice(None),) * place + (bounds,)]
            axes[place] = joined([contents.shape[place]])
        elif bounds.step is None:
            start = 0 if bounds.start is None else bounds.start
            stop = length_of(axes[place]) if bounds.stop is None else bounds.stop
            axes[place] = sliced(axes[place], start, stop)
        else:
            raise UnprovedError("it takes only a part of a tensor")
        return self.derived(axes, contents)

    def split(self, split_size: Any, dim: int = 0) -> tuple[StandIn, ...]:
        lengths = split_size
        if type(split_size) is int:
            count = count_of(self.axes[self.counted_place_of(dim)])
            lengths = [split_size for _ in range(0, count, split_size)]
        parts, start = [], 0
        for length in lengths:
            parts.append(self.part(dim, slice(start, start + length)))
            start = start + length
        return tuple(parts)

    def __getitem__(self, key: object) -> StandIn:
        indices = key if isinstance(key, tuple) else (key,)
        indexed_axes = sum(index is not None and index is not ... for index in indices)
        result, place = self, 0
        for index in indices:
            if index is ...:
                place += len(self.axes) - indexed_axes
            elif index is None:
                result, place = result.unsqueeze(place), place + 1
            elif isinstance(index, slice):
                result, place = result.part(place, index), place + 1
            elif type(index) is int:
                result = result.select(place, index)
            else:
                raise UnprovedError("it picks elements of a tensor")
        return result

    # Arithmetic.

    def combined(self, other: object, rule: Callable[[object, object], object]) -> StandIn:
        axes = self.axes
        operand: Any = other
        if isinstance(other, StandIn):
            axes, operand = broadcast(self.axes, other.axes), other.contents
        elif type(other) not in (int, float):
            raise UnprovedError("it has a term of its own")
        return self.derived(axes, np.frompyfunc(rule, 2, 1)(self.contents, operand))

    def mul(self, other: object) -> StandIn:
        return self.combined(other, elements.times)

    def add(self, other: object) -> StandIn:
        return self.combined(other, elements.plus)

    def sub(self, other: Any) -> StandIn:
        return self.add(-other)

    __mul__ = __rmul__ = mul
    __add__ = __radd__ = add
    __sub__ = sub

    def sum(self, dim: int | Sequence[int], keepdim: bool = False) -> StandIn:
        dims = [dim] if isinstance(dim, int) else dim
        summed = sorted(self.counted_place_of(one) for one in dims)
        if not summed:  # torch takes that for all the axes
            raise UnprovedError("it has a sum of its own")
        kept = [place for place in range(len(self.axes)) if place not in summed]
        rows = self.permute([*kept, *summed]).flatten(len(kept)).contents
        totals = [elements.total(row) for row in rows.reshape(-1, rows.shape[-1])]
        if keepdim:
            return self.derived([() if k in summed else x for k, x in enumerate(self.axes)], totals)
        return self.derived([self.axes[place] for place in kept], totals)


def cat(tensors: Sequence[StandIn], dim: int = 0) -> StandIn:
    first, *_ = tensors
    place = first.counted_place_of(dim)
    before, after = first.axes[:place], first.axes[place + 1 :]
    for tensor in tensors:
        if tensor.axes != [*before, tensor.axes[tensor.counted_place_of(dim)], *after]:
            raise UnprovedError("it joins tensors whose axes differ")
    contents = np.concatenate([tensor.contents for tensor in tensors], axis=place)
    return first.derived([*before, joined([contents.shape[place]]), *after], contents)


def stack(tensors: Sequence[StandIn], dim: int = 0) -> StandIn:
    return cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


def grid_sample(
    input: StandIn,
    grid: StandIn,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> StandIn:
    if mode != "bilinear" or padding_mode != "zeros" or align_corners:
        raise UnprovedError("it gives grid_sample other options")
    images, channels, *image_axes = input.axes
    grid_images, rows, columns, coordinates = grid.axes
    level = sizes.level_with(image_axes)
    is_value = list(input.contents.flat) == [elements.Pixel()]
    if level is None or not is_value or images != grid_images or coordinates != (2,):
        raise UnprovedError("it samples something else than a level of its value")
    samples = [elements.sample(level, x, y) for x, y in grid.contents.reshape(-1, 2)]
    return input.derived([images, channels, rows, columns], samples)


def _listed(arguments: tuple[Any, ...]) -> list[Any]:
    """Sizes and axes come one by one, or in one sequence."""
    first, *others = arguments
    is_sequence = isinstance(first, (list, tuple, ReadOnlyList)) and not others
    return list(first if is_sequence else arguments)


# torch's built-in functions, by their names.
FUNCTIONS: dict[str, Callable[..., object]] = {
    **dict.fromkeys(("cat", "concat", "concatenate"), cat),
    "stack": stack,
    **{name: getattr(StandIn, name) for name in ("reshape", "flatten", "permute", "transpose")},
    **{name: getattr(StandIn, name) for name in ("unsqueeze", "unbind", "mul", "add", "sum")},
}
