"""Sparse4D's aggregation: attention in which one location serves all of a camera's levels.

To attention, an anchor is a query, a group is a head, and each level of each camera is a level.
"""

from typing import NamedTuple

from torch import Tensor

from deform_compat.core.arguments import check_like, check_rank, check_tensors
from deform_compat.core.torch_state import is_dynamo_tracing, untraced
from deform_compat.extensions import attention
from deform_compat.extensions.attention import AttentionGradients, Levels, Samples
from deform_compat.operators.attention.call import check_points

_FEATURES = "[batch, pixels of all cameras and levels, channels]"
_SHAPES = "[cameras, levels, 2]"
_STARTS = "[cameras, levels]"
_LOCATIONS = "[batch, anchors, points, cameras, 2]"
_WEIGHTS = "[batch, anchors, points, cameras, levels, groups]"


class Views(NamedTuple):
    """The constants above give their axes."""

    features: Tensor
    shapes: Tensor
    starts: Tensor
    locations: Tensor
    weights: Tensor


def forward(views: Views) -> Tensor:
    _check(views)
    samples = _as_samples(views, _outside(views.locations))
    return attention.forward(_as_levels(views), samples, skips_nan=False)


def backward_into_buffers(views: Views, grad_output: Tensor, buffers: AttentionGradients) -> None:
    """Adds each gradient to its buffer."""
    _check(views)
    check_like("grad_mc_ms_feat", buffers.value, views.features)
    check_like("grad_sampling_location", buffers.locations, views.locations)
    check_like("grad_weights", buffers.weights, views.weights)
    outside = _outside(views.locations)
    samples = _as_samples(views, outside)
    found = attention.backward(_as_levels(views), samples, grad_output, skips_nan=False)
    buffers.value.add_(found.value.flatten(2))

    # All the groups, and all the levels of a camera, share a location. So their gradients add up.
    by_camera = (views.weights.shape[3], -1)
    of_all_groups = found.locations.sum(2)
    of_all_levels = of_all_groups.unflatten(2, by_camera).sum(3)
    buffers.locations.add_(of_all_levels.transpose(2, 3))

    grad_weights = _swap_points_and_groups(found.weights.unflatten(3, by_camera))
    buffers.weights.add_(grad_weights.masked_fill(outside.unsqueeze(5), 0))


def _outside(locations: Tensor) -> Tensor:
    """[batch, anchors, points, cameras, 1]. A point outside a camera's image counts for nothing."""
    return (locations <= 0).logical_or(locations >= 1).any(4, keepdim=True)


def _as_levels(views: Views) -> Levels:
    groups = views.weights.shape[5]
    return Levels(
        value=views.features.unflatten(2, (groups, -1)),
        shapes=views.shapes.flatten(0, 1),
        starts=views.starts,
    )


def _as_samples(views: Views, outside: Tensor) -> Samples:
    """A point that is outside gets no weight, and moves to where it reads no pixel."""
    levels, groups = views.weights.shape[4:]
    by_camera = views.locations.masked_fill(outside, -1).transpose(2, 3)
    by_level = by_camera.repeat_interleave(levels, dim=2)
    weights = views.weights.flatten(4).masked_fill(outside, 0).unflatten(4, (levels, groups))
    return Samples(
        locations=by_level.unsqueeze(2).expand(-1, -1, groups, -1, -1, -1),
        weights=_swap_points_and_groups(weights).flatten(3, 4),
    )


def _swap_points_and_groups(weights: Tensor) -> Tensor:
    return weights.permute(0, 1, 5, 3, 4, 2)


def _check(views: Views) -> None:
    names = ("mc_ms_feat", "spatial_shape", "scale_start_index", "sampling_location", "weights")
    layouts = (_FEATURES, _SHAPES, _STARTS, _LOCATIONS, _WEIGHTS)
    check_tensors(names, views)
    for name, tensor, layout in zip(names, views, layouts):
        check_rank(name, tensor, layout)
    with untraced():
        _check_sizes(views)


def _check_sizes(views: Views) -> None:
    batch, anchors, points, cameras, levels, groups = views.weights.shape
    if (
        tuple(views.locations.shape) != (batch, anchors, points, cameras, 2)
        or tuple(views.shapes.shape) != (cameras, levels, 2)
        or groups == 0
        or views.features.shape[2] % groups != 0
    ):
        tensors = (views.features, views.shapes, views.locations, views.weights)
        found = [tuple(tensor.shape) for tensor in tensors]
        layouts = [_FEATURES, _SHAPES, _LOCATIONS, _WEIGHTS]
        raise RuntimeError(f"the shapes {found} do not fit {layouts}, with whole groups")
    if not is_dynamo_tracing():  # The operator in its graph checks.
        check_points((points, cameras, levels))
