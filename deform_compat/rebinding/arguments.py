"""How copies of attention take their arguments, and how those become a call of our operator.

torch.compile traces this code. Old releases cannot read a named tuple's properties, so the records
here have only fields.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Final, Literal, NamedTuple

import torch
from torch import Tensor

from deform_compat.core.tensor_kinds import viewable
from deform_compat.core.torch_state import is_compiling
from deform_compat.dispatch.execute import needs_grad
from deform_compat.dispatch.request import Request, make_request
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.attention.call import AttentionOptions, AttentionTensors
from deform_compat.operators.attention.levels import as_tensor

# The names of their parameters.
VALUE = "value"
LOCATIONS = "sampling_locations"
WEIGHTS = "attention_weights"
SPATIAL_SHAPES = "value_spatial_shapes"
POINTS = "num_points_list"
REQUIRED = (VALUE, LOCATIONS, WEIGHTS, SPATIAL_SHAPES)
# Each of these may have the levels' heights and widths. The lists come first, since reading them
# needs no wait for the device.
SHAPES = ("value_spatial_shapes_list", "value_spatial_shapes_hw", SPATIAL_SHAPES)

# The layouts of their value.
Layout = Literal["pixels first", "pixels last", "by level"]
PIXELS_FIRST: Final = "pixels first"  # [batch, pixels, heads, channels], as our operator has it.
PIXELS_LAST: Final = "pixels last"  # [batch, heads, channels, pixels].
BY_LEVEL: Final = "by level"  # A sequence with one pixels-last tensor for each level.


class CopyCall(NamedTuple):
    """The arguments of one call of a copy of attention."""

    value: Tensor | Sequence[Tensor]
    locations: Tensor
    weights: Tensor
    others: Mapping[str, object]  # These go by name, since each project has its own.


class Form(NamedTuple):
    """What a proof found out about how the function reads its arguments."""

    shapes_parameter: str  # One of SHAPES.
    layout: Layout
    points: tuple[int, ...]  # How many a query has in each level.


class Arranged(NamedTuple):
    """A call's tensors, with their axes as our operator takes them."""

    value: Tensor
    locations: Tensor
    weights: Tensor


def sorted_out(named: Mapping[str, object]) -> CopyCall | None:
    """The call with these arguments, or None if one that should be a tensor is something else."""
    value = named[VALUE]
    locations = named[LOCATIONS]
    weights = named[WEIGHTS]
    if not isinstance(locations, Tensor) or not isinstance(weights, Tensor):
        return None
    if isinstance(value, (list, tuple)):
        if len(value) == 0 or not all(isinstance(level, Tensor) for level in value):
            return None
    elif not isinstance(value, Tensor):
        return None
    others = {name: named[name] for name in named if name not in (VALUE, LOCATIONS, WEIGHTS)}
    return CopyCall(value, locations, weights, others)


def by_name(call: CopyCall) -> dict[str, object]:
    """The keywords with which their function takes this call."""
    return {VALUE: call.value, LOCATIONS: call.locations, WEIGHTS: call.weights, **call.others}


def parts_of_value(call: CopyCall) -> Sequence[Tensor]:
    return [call.value] if isinstance(call.value, Tensor) else call.value


def tensors_of(call: CopyCall) -> list[Tensor]:
    return [*parts_of_value(call), call.locations, call.weights]


def arranged(call: CopyCall, layout: Layout) -> Arranged:
    if not isinstance(call.value, Tensor):  # The layout is BY_LEVEL.
        value = torch.cat([level.permute(0, 3, 1, 2) for level in call.value], dim=1)
    elif layout == PIXELS_LAST:
        value = call.value.permute(0, 3, 1, 2)
    else:
        value = call.value
    # Our operator has one axis for the points of all levels.
    locations = viewable(call.locations).flatten(3, -2)
    weights = viewable(call.weights).flatten(3)
    return Arranged(value, locations, weights)


def request_for(call: CopyCall, form: Form) -> Request:
    """The validated call of our operator. It raises for arguments that the operator refuses."""
    value, locations, weights = arranged(call, form.layout)
    if needs_grad((value, locations, weights)) and not is_compiling():
        # Their code saves ``2 * locations - 1``, so its caller is free to change the locations.
        locations = locations.clone()
    shapes = as_tensor(call.others[form.shapes_parameter], value)
    tensors = AttentionTensors(value, shapes, locations, weights)
    # grid_sample lets a NaN location show in the result.
    options = AttentionOptions(form.points, skips_nan=False)
    return make_request(ATTENTION, tensors, options)
