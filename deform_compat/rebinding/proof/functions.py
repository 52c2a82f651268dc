"""The stand-ins for those of torch's functions that attention needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from deform_compat.rebinding.proof import elements, sizes
from deform_compat.rebinding.proof.axes import joined
from deform_compat.rebinding.proof.opaque import UnprovedError
from deform_compat.rebinding.proof.tensors import StandIn


def cat(tensors: Sequence[StandIn], dim: int = 0) -> StandIn:
    first = tensors[0]
    place = first.counted_place_of(dim)
    before = first.axes[:place]
    after = first.axes[place + 1 :]
    for tensor in tensors:
        own_axis = tensor.axes[tensor.counted_place_of(dim)]
        if tensor.axes != [*before, own_axis, *after]:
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
    is_the_value = list(input.contents.flat) == [elements.Pixel()]
    if level is None or not is_the_value or images != grid_images or coordinates != (2,):
        raise UnprovedError("it samples something else than a level of its value")
    samples = [elements.sample(level, x, y) for x, y in grid.contents.reshape(-1, 2)]
    return input.derived([images, channels, rows, columns], samples)


# By the name of torch's function. The first table is for those that torch has in C++.
FOR_BUILT_INS: dict[str, Callable[..., object]] = {
    "add": StandIn.add,
    "cat": cat,
    "concat": cat,
    "concatenate": cat,
    "flatten": StandIn.flatten,
    "mul": StandIn.mul,
    "permute": StandIn.permute,
    "reshape": StandIn.reshape,
    "stack": stack,
    "sum": StandIn.sum,
    "transpose": StandIn.transpose,
    "unbind": StandIn.unbind,
    "unsqueeze": StandIn.unsqueeze,
}
FOR_PYTHON_FUNCTIONS: dict[str, Callable[..., object]] = {
    "grid_sample": grid_sample,
    "split": StandIn.split,
}
