"""Sparse4D's aggregation: attention in which one location serves all of a camera's levels."""

from typing import Any

from torch import Tensor

from deform_compat.core.arguments import check_like, check_rank, check_tensors
from deform_compat.core.torch_state import is_dynamo_tracing, untraced
from deform_compat.extensions import attention
from deform_compat.extensions.adapters import Named, Row
from deform_compat.operators.attention.call import check_points

_TENSORS = {
    "mc_ms_feat": "[batch, pixels of all cameras and levels, channels]",
    "spatial_shape": "[cameras, levels, 2]",
    "scale_start_index": "[cameras, levels]",
    "sampling_location": "[batch, anchors, points, cameras, 2]",
    "weights": "[batch, anchors, points, cameras, levels, groups]",
}
_BUFFERED = ("mc_ms_feat", "sampling_location", "weights")


def forward(given: Named) -> Tensor:
    arguments, _ = _as_attention(given)
    return attention.forward(arguments, skips_nan=False)


def backward(given: Named) -> None:
    """Adds each gradient to its buffer."""
    arguments, outside = _as_attention(given)
    for name in _BUFFERED:
        check_like(f"grad_{name}", given[f"grad_{name}"], given[name])
    features, locations, weights = attention.backward({**given, **arguments}, skips_nan=False)
    by_camera = (given["weights"].shape[3], -1)
    given["grad_mc_ms_feat"].add_(features.flatten(2))
    locations = locations.sum(2).unflatten(2, by_camera).sum(3)
    given["grad_sampling_location"].add_(locations.transpose(2, 3))
    weights = weights.unflatten(3, by_camera).permute(0, 1, 5, 3, 4, 2)
    given["grad_weights"].add_(weights.masked_fill(outside.unsqueeze(5), 0))


def _as_attention(given: Named) -> tuple[Named, Tensor]:
    """And the points that lie outside their camera's image, which count for nothing."""
    features, shapes, starts, locations, weights = tensors = [given[name] for name in _TENSORS]
    check_tensors(list(_TENSORS), tensors)
    for (name, layout), tensor in zip(_TENSORS.items(), tensors):
        check_rank(name, tensor, layout)
    _check_sizes(features, shapes, locations, weights)
    *_, levels, groups = weights.shape
    outside = (locations <= 0).logical_or(locations >= 1).any(4, keepdim=True)
    places = locations.masked_fill(outside, -1).transpose(2, 3).repeat_interleave(levels, dim=2)
    weights = weights.flatten(4).masked_fill(outside, 0).unflatten(4, (levels, groups))
    arguments = {
        "value": features.unflatten(2, (groups, -1)),
        "value_spatial_shapes": shapes.flatten(0, 1),
        "value_level_start_index": starts,
        "sampling_locations": places.unsqueeze(2).expand(-1, -1, groups, -1, -1, -1),
        "attention_weights": weights.permute(0, 1, 5, 3, 4, 2).flatten(3, 4),
    }
    return arguments, outside


def _check_sizes(features: Any, shapes: Any, locations: Any, weights: Any) -> None:
    with untraced():
        *points, levels, groups = weights.shape
        fits = (*points, 2) == locations.shape and (points[-1], levels, 2) == shapes.shape
        if not fits or not groups or features.shape[2] % groups:
            found = [tuple(t.shape) for t in (features, shapes, locations, weights)]
            layouts = [layout for name, layout in _TENSORS.items() if "start" not in name]
            raise RuntimeError(f"the shapes {found} do not fit {layouts}, with whole groups")
        if not is_dynamo_tracing():
            check_points((*points[2:], levels))


_ARGUMENTS = " ".join(_TENSORS)
FORWARD: Row = (forward, _ARGUMENTS)
BACKWARD: Row = (backward, f"{_ARGUMENTS} grad_output grad_{' grad_'.join(_BUFFERED)}")
