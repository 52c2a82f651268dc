"""How other packages pass the arguments of attention."""

from __future__ import annotations

import operator
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deform_compat.core.torch_state import is_autocast_enabled, is_compiling, viewable
from deform_compat.dispatch.execute import needs_grad
from deform_compat.dispatch.request import Request, make_request
from deform_compat.extensions.adapters import Named
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.attention.call import AttentionOptions, AttentionTensors
from deform_compat.operators.attention.levels import as_tensor

VALUE, LOCATIONS, WEIGHTS = TENSORS = ("value", "sampling_locations", "attention_weights")
REQUIRED = (*TENSORS, "value_spatial_shapes")
# The parameters that may have each level's height and width. The lists spare a wait for the device.
SHAPES = ("value_spatial_shapes_list", "value_spatial_shapes_hw", "value_spatial_shapes")
_POINTS = "num_points_list"

# The value is [N, S, heads, D], or [N, heads, D, S], or one of the latter for each level.
PIXELS_FIRST, PIXELS_LAST, BY_LEVEL = "pixels first", "pixels last", "by level"


class Outline(NamedTuple):
    """All that a proof may know of a call. It holds for every call with the same outline."""

    location_axes: tuple[int, ...]  # after those of the batch, the queries and the heads
    weight_axes: tuple[int, ...]
    device_type: str
    dtype: torch.dtype | None  # None if the tensors differ, or autocast may change one
    sequences: tuple[tuple[str, str, int], ...]  # each one's name, kind and length
    options: tuple[tuple[str, object], ...]  # the arguments whose values are known
    others: tuple[str, ...]  # those of which nothing is known


class Form(NamedTuple):
    """What a proof found out about how the function reads its arguments."""

    shapes: str  # one of SHAPES
    layout: str
    points: tuple[int, ...]  # for each level


def tensors_of(given: Named) -> list[Any]:
    value = given[VALUE]
    maps = value if isinstance(value, (list, tuple)) else [value]
    return [*maps, given[LOCATIONS], given[WEIGHTS]]


def outline_of(given: Named, defaults: Named) -> tuple[Any, ...]:
    """The fields of an ``Outline``, in a plain tuple, which Dynamo can take for a constant."""
    sequences, others = [], []
    options: list[tuple[str, object]] = []
    for name, argument in given.items():
        if name in TENSORS:
            if not isinstance(argument, Tensor):
                sequences.append((name, _kind_of(argument), len(argument)))
        elif argument is None or type(argument) in (bool, str, FunctionType):
            options.append((name, argument))
        elif name in SHAPES and _has_rows(argument):
            sequences.append((name, _kind_of(argument), operator.index(len(argument))))
        elif name == _POINTS and isinstance(argument, (list, tuple)):
            sequences.append((name, _kind_of(argument), len(argument)))
            options.append((name, _pinned(argument)))
        elif _is_default_number(argument, defaults.get(name)):  # any other may never come again
            options.append((name, defaults[name]))
        else:
            others.append(name)
    locations, weights = given[LOCATIONS], given[WEIGHTS]
    device_type = "cpu" if locations.is_cpu else locations.device.type
    return (
        _pinned(locations.shape[3:]),
        _pinned(weights.shape[3:]),
        device_type,
        _only_dtype(tensors_of(given), device_type),
        tuple(sequences),
        tuple(options),
        tuple(others),
    )


def _pinned(counts: Any) -> tuple[int, ...]:
    """``operator.index`` makes a compiler's symbolic size a plain number."""
    return tuple([operator.index(count) for count in counts])


def _has_rows(shapes: Any) -> bool:
    return isinstance(shapes, (list, tuple)) or getattr(shapes, "ndim", None) == 2


def _kind_of(sequence: object) -> str:
    if isinstance(sequence, (list, tuple)):
        return "list" if isinstance(sequence, list) else "tuple"
    return "tensor" if isinstance(sequence, Tensor) else "other"


def _is_default_number(argument: object, default: object) -> bool:
    return type(default) in (int, float) and type(argument) is type(default) and argument == default


def _only_dtype(tensors: list[Tensor], device_type: str) -> torch.dtype | None:
    first, *others = tensors
    dtype = first.dtype
    for tensor in others:
        if tensor.dtype != dtype:
            return None
    return None if dtype != torch.float32 and is_autocast_enabled(device_type) else dtype


def arranged(given: Named, layout: str) -> tuple[Tensor, Tensor, Tensor]:
    """The value, locations and weights, or their gradients, as our operator takes them."""
    value = given[VALUE]
    if layout == BY_LEVEL:
        value = torch.cat([level.permute(0, 3, 1, 2) for level in value], dim=1)
    elif layout == PIXELS_LAST:
        value = value.permute(0, 3, 1, 2)
    return value, viewable(given[LOCATIONS]).flatten(3, -2), viewable(given[WEIGHTS]).flatten(3)


def read(given: Named, form: Form) -> Request:
    value, locations, weights = arranged(given, form.layout)
    if needs_grad((value, locations, weights)) and not is_compiling():
        # Theirs saves ``2 * locations - 1``, so the caller may go on to change the locations.
        locations = locations.clone()
    shapes = as_tensor(given[form.shapes], value)
    skips_nan = False  # grid_sample lets a NaN location show in the result
    tensors = AttentionTensors(value, shapes, locations, weights)
    return make_request(ATTENTION, tensors, AttentionOptions(form.points, skips_nan))
