"""Makes a saved graph give NaN when it is run on sizes that do not fit one another.

Validation does not go into a graph, and few formats can raise an error. So the graph measures its
tensors and compares the sizes with tensor operators. Sizes that are fixed add nothing to it.
"""

from __future__ import annotations

from typing import NamedTuple, Union

import torch
from torch import Tensor

from deform_compat.operators.base import Call
from deform_compat.operators.calls import by_name
from deform_compat.operators.window import Window

_Length = Union[Tensor, int]  # It is a tensor of one value if the graph leaves it free.

# From the label in ``Operator.free_axes`` of each side of the input, to that side's in the output.
_OUTPUT_SIDES = {"depth": "slices", "height": "rows", "width": "columns"}
_NO_LIMIT = 2**30


class _Condition(NamedTuple):
    """It holds if ``0 <= value <= most``."""

    value: _Length
    most: int


def nan_unless_sizes_fit(output: Tensor, call: Call, window: Window | None = None) -> Tensor:
    """``window`` is the call's, if it has one."""
    lengths = _lengths_by_label(call)
    conditions = [
        _Condition(other - first, most=0) for first, *others in lengths.values() for other in others
    ]
    if window is not None:
        conditions += _window_conditions(window, lengths)
    failed = [
        torch.logical_or(condition.value < 0, condition.value > condition.most)
        for condition in conditions
        if isinstance(condition.value, Tensor)  # Validation has checked the others.
    ]
    if not failed:
        return output
    failures = torch.cat(failed).to(output.dtype).sum()
    # The NaN is the root of a negative number, since quantisers fail on a graph that holds one.
    # A unary minus would be one more operator for converters to know. They have subtraction.
    zero_or_nan = (0 - failures).sqrt()
    return output + zero_or_nan


def _lengths_by_label(call: Call) -> dict[str, list[_Length]]:
    """The lengths of the free axes. Those with one label, such as "batch", should be equal."""
    lengths: dict[str, list[_Length]] = {}
    for name, tensor in by_name(call).items():
        for axis, label in call.operator.free_axes.get(name, {}).items():
            lengths.setdefault(label, []).append(_length(tensor, axis % tensor.dim()))
    return lengths


def _window_conditions(window: Window, lengths: dict[str, list[_Length]]) -> list[_Condition]:
    """They hold if the window gives, along each axis, as many outputs as there are offsets."""
    sides = [side for side in _OUTPUT_SIDES if side in lengths]
    conditions = []
    for side, stride, padding, span in zip(sides, window.stride, window.padding, window.spans()):
        inputs = lengths[side][0]
        outputs = lengths[_OUTPUT_SIDES[side]][0]
        # So many padded pixels lie past the last window. It is negative if that window overhangs.
        spare = inputs + 2 * padding - span - 1 - (outputs - 1) * stride
        # Less than a stride may be left over or overhang.
        conditions.append(_Condition(spare + stride - 1, most=2 * stride - 2))
        # As in torchvision, a window may overhang only if it is the only one.
        conditions.append(_Condition(spare * (outputs - 1), most=_NO_LIMIT))
    return conditions


def _length(tensor: Tensor, axis: int) -> _Length:
    """A free length is found by counting a line of ones when the graph runs.

    To read it from the shape would not do: exporters merge the sizes that the example had equal.
    """
    if type(tensor.shape[axis]) is int:
        return tensor.shape[axis]
    # The batch is cut last, since that slice may be a copy of a whole image. The measured axis is
    # left alone, since a slice of all of it makes torch 2.7 add a guard.
    line = tensor
    for other_axis in reversed(range(tensor.dim())):
        if other_axis != axis:
            line = torch.ops.aten.slice.Tensor(line, other_axis, 0, 1)
    return torch.ones_like(line, dtype=torch.int64).sum().reshape(1)
