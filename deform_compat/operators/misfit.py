"""A saved graph may be run on sizes that do not fit one another, and few formats can raise."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from deform_compat.operators.base import by_name

_AXES = (("depth", "slices"), ("height", "rows"), ("width", "columns"))


def nan_unless_sizes_fit(output: Tensor, call: Any) -> Tensor:
    sizes: dict[str, list[Any]] = {}
    for name, tensor in by_name(call).items():
        for axis, label in call.operator.free_axes.get(name, {}).items():
            sizes.setdefault(label, []).append(_length(tensor, axis % tensor.dim()))
    # Each number must lie from 0 to its bound.
    ranges = [(size - first, 0) for first, *others in sizes.values() for size in others]
    axes = [(sizes[side][0], sizes[count][0]) for side, count in _AXES if count in sizes]
    if axes:
        for (side, count), kernel, stride, padding, dilation in zip(axes, *call.window):
            spare = side + 2 * padding - dilation * (kernel - 1) - 1 - (count - 1) * stride
            # One output may overhang by less than a stride, as in torchvision.
            ranges += [(spare + stride - 1, 2 * stride - 2), (spare * (count - 1), 2**30)]
    wrong = [torch.logical_or(n < 0, n > most) for n, most in ranges if isinstance(n, Tensor)]
    if not wrong:
        return output
    return output + (0 - torch.cat(wrong).to(output.dtype).sum()).sqrt()


def _length(tensor: Tensor, axis: int) -> Tensor | int:
    """Counted when the graph runs: exporters take sizes that the example had equal for one."""
    if type(tensor.shape[axis]) is int:
        return tensor.shape[axis]
    # The batch comes last, since its slice may be a copy of it all. A whole slice makes 2.7 guard.
    for other in sorted({*range(tensor.dim())} - {axis}, reverse=True):
        tensor = torch.ops.aten.slice.Tensor(tensor, other, 0, 1)
    return torch.ones_like(tensor, dtype=torch.int64).sum().reshape(1)
