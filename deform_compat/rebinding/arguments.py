"""How other packages pass the arguments of attention: one reader, and its reverse."""

from typing import Any

import torch
from torch import Tensor

from deform_compat.dispatch.request import Request, make_request
from deform_compat.extensions.adapters import Named
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.attention.call import AttentionCall
from deform_compat.operators.attention.levels import as_tensor
from deform_compat.operators.attention.normalize import flat_if_free

TENSORS = ("value", "sampling_locations", "attention_weights")
REQUIRED = (*TENSORS, "value_spatial_shapes")
# The ranks of locations and weights; whether the shapes are a tensor; whether the value is a list.
Variant = tuple[int, int, bool, bool]
# The value is [N, S, heads, D], or [N, heads, D, S], or one of those for each level.
PIXELS_FIRST, PIXELS_LAST, BY_LEVEL = "pixels first", "pixels last", "by level"

_LISTS = ("value_spatial_shapes_list", "value_spatial_shapes_hw")  # these spare a wait
_STARTS = ("level_start_index", "value_level_start_index")
KNOWN = (*REQUIRED, *_LISTS, *_STARTS, "self", "num_points_list", "method", "im2col_step")


def _shapes(given: Named) -> Any:
    lists = [given[name] for name in _LISTS if given.get(name) is not None]
    return lists[0] if lists else given["value_spatial_shapes"]


def variant_of(given: Named) -> Variant:
    ranks = given["sampling_locations"].dim(), given["attention_weights"].dim()
    return *ranks, isinstance(_shapes(given), Tensor), not isinstance(given["value"], Tensor)


def read(given: Named, layout: str) -> Request:
    value, locations, weights = [given[name] for name in TENSORS]
    if layout == BY_LEVEL:
        value = torch.cat([level.permute(0, 3, 1, 2) for level in value], dim=1)
    elif layout == PIXELS_LAST:
        value = value.permute(0, 3, 1, 2)
    shapes, points = as_tensor(_shapes(given), value), given.get("num_points_list")
    if locations.dim() == 6 and weights.dim() == 4:
        weights = weights.unflatten(3, locations.shape[3:5])
    if locations.dim() == 5 and points is None:
        points = [locations.shape[3] // shapes.shape[0]] * shapes.shape[0]
    locations, weights, points = flat_if_free(locations, weights, points)
    return make_request(ATTENTION, (value, shapes, locations, weights), (points, False))


def write(call: AttentionCall, variant: Variant, layout: str) -> Named:
    """A value for each parameter that is ``KNOWN``."""
    shapes, levels = call.spatial_shapes, (len(call.points), -1)
    pairs, pixels = [tuple(level) for level in shapes.tolist()], shapes.prod(dim=1)
    locations, weights = call.locations, call.weights
    locations_rank, weights_rank, as_tensor, _ = variant
    value = call.value if layout == PIXELS_FIRST else call.value.permute(0, 2, 3, 1).contiguous()
    return {
        "self": None,  # a method that reads its layer's settings must fail the comparison
        "value": value.split(pixels.tolist(), dim=3) if layout == BY_LEVEL else value,
        "value_spatial_shapes": shapes if as_tensor else pairs,
        **dict.fromkeys(_LISTS, None if as_tensor else pairs),
        **dict.fromkeys(_STARTS, pixels.cumsum(0) - pixels),
        "sampling_locations": locations.unflatten(3, levels) if locations_rank == 6 else locations,
        "attention_weights": weights.unflatten(3, levels) if weights_rank == 5 else weights,
        "num_points_list": list(call.points),
        "method": "default",
        "im2col_step": 64,
    }
