"""Sparse4D's aggregation: attention in which one location serves all of a camera's levels.

To attention, an anchor is a query, a group is a head, and each level of each camera is a level.

The extension has two layouts under one name. Sparse4D v3's sums the points of each anchor. The one
of Sparse4D v2 and GaussianFormer gives a result for each point, so it is v3's with one point for
each anchor, and with cameras that all have the same levels.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from deform_compat.core.arguments import check_like, check_tensors
from deform_compat.core.torch_state import is_dynamo_tracing, untraced
from deform_compat.extensions import attention
from deform_compat.extensions.attention import AttentionGradients, Levels, Samples
from deform_compat.operators.attention.call import check_points

_NAMES = ("mc_ms_feat", "spatial_shape", "scale_start_index", "sampling_location", "weights")
_V3_AXES = (
    "[batch, pixels of all cameras and levels, channels]",
    "[cameras, levels, 2]",
    "[cameras, levels]",
    "[batch, anchors, points, cameras, 2]",
    "[batch, anchors, points, cameras, levels, groups]",
)
_V2_AXES = (
    "[batch, cameras, pixels of all levels, channels]",
    "[levels, 2]",
    "[levels]",
    "[batch, points, cameras, 2]",
    "[batch, points, cameras, levels, groups]",
)
_NOWHERE = -1.0  # A location that reads no pixel, however small the level is.


class Views(NamedTuple):
    """The constants above give their axes, in each layout."""

    features: Tensor
    shapes: Tensor
    starts: Tensor
    locations: Tensor
    weights: Tensor


def forward(given: Views) -> Tensor:
    views = _in_v3_layout(given)
    samples = _as_samples(views, _outside(views.locations))
    return attention.forward(_as_levels(views), samples, skips_nan=False)


def backward_into_buffers(given: Views, grad_output: Tensor, buffers: AttentionGradients) -> None:
    """Adds each gradient to its buffer."""
    views = _in_v3_layout(given)
    check_like("grad_mc_ms_feat", buffers.value, given.features)
    check_like("grad_sampling_location", buffers.locations, given.locations)
    check_like("grad_weights", buffers.weights, given.weights)
    for buffer, gradient in zip(buffers, _gradients(views, grad_output)):
        buffer.add_(gradient.reshape_as(buffer))


def _gradients(views: Views, grad_output: Tensor) -> AttentionGradients:
    outside = _outside(views.locations)
    samples = _as_samples(views, outside)
    found = attention.backward(_as_levels(views), samples, grad_output, skips_nan=False)

    # All the groups, and all the levels of a camera, share a location. So their gradients add up.
    by_camera = (views.weights.shape[3], -1)
    of_all_groups = found.locations.sum(2)
    of_all_levels = of_all_groups.unflatten(2, by_camera).sum(3)
    grad_weights = _swap_points_and_groups(found.weights.unflatten(3, by_camera))
    return AttentionGradients(
        value=found.value.flatten(2),
        locations=of_all_levels.transpose(2, 3).masked_fill(outside, 0),
        weights=grad_weights.masked_fill(outside.unsqueeze(5), 0),
    )


def _outside(locations: Tensor) -> Tensor:
    """[batch, anchors, points, cameras, 1]. A point outside a camera's image counts for nothing."""
    return (locations <= 0).logical_or(locations >= 1).any(4, keepdim=True)


def _as_levels(views: Views) -> Levels:
    groups = views.weights.shape[5]
    # ``unflatten`` would fix the other sizes in an ONNX file, with ``dynamo=False``.
    images, pixels, channels = views.features.shape
    return Levels(
        value=views.features.reshape(images, pixels, groups, channels // groups),
        shapes=views.shapes.flatten(0, 1),
        starts=views.starts,
    )


def _as_samples(views: Views, outside: Tensor) -> Samples:
    """A point that is outside gets no weight, and moves to where it reads no pixel."""
    levels, groups = views.weights.shape[4:]
    by_camera = views.locations.masked_fill(outside, _NOWHERE).transpose(2, 3)
    by_level = by_camera.repeat_interleave(levels, dim=2)
    weights = views.weights.flatten(4).masked_fill(outside, 0).reshape(views.weights.shape)
    return Samples(
        locations=by_level.unsqueeze(2).expand(-1, -1, groups, -1, -1, -1),
        weights=_swap_points_and_groups(weights).flatten(3, 4),
    )


def _swap_points_and_groups(weights: Tensor) -> Tensor:
    return weights.permute(0, 1, 5, 3, 4, 2)


def _in_v3_layout(views: Views) -> Views:
    """Checks the arguments. Their ranks tell which layout they have."""
    check_tensors(_NAMES, views)
    if _has_ranks_of(views, _V3_AXES):
        with untraced():
            _check_v3_sizes(views)
        return views
    if _has_ranks_of(views, _V2_AXES):
        with untraced():
            _check_v2_sizes(views)
        return _from_v2_layout(views)
    raise RuntimeError(
        f"the shapes {_shapes_of(views)} of {', '.join(_NAMES)} fit no layout that we know. "
        f"Sparse4D v3 has {', '.join(_V3_AXES)}. "
        f"Sparse4D v2 and GaussianFormer have {', '.join(_V2_AXES)}."
    )


def _from_v2_layout(views: Views) -> Views:
    cameras, pixels = views.features.shape[1:3]
    camera_starts = torch.arange(cameras, device=views.starts.device) * pixels
    # v2's kernel skips a point whose location is NaN, whereas v3's lets the NaN through.
    locations = views.locations.masked_fill(views.locations.isnan(), _NOWHERE)
    return Views(
        features=views.features.flatten(1, 2),
        shapes=views.shapes.expand(cameras, -1, -1),
        starts=camera_starts.unsqueeze(1) + views.starts,
        locations=locations.unsqueeze(2),
        weights=views.weights.unsqueeze(2),
    )


def _has_ranks_of(views: Views, layout: tuple[str, ...]) -> bool:
    return [tensor.dim() for tensor in views] == [axes.count(",") + 1 for axes in layout]


def _check_v3_sizes(views: Views) -> None:
    batch, anchors, points, cameras, levels, _ = views.weights.shape
    if (
        tuple(views.locations.shape) != (batch, anchors, points, cameras, 2)
        or tuple(views.shapes.shape) != (cameras, levels, 2)
        or not _has_whole_groups(views)
    ):
        raise _misfit(views, _V3_AXES)
    if not is_dynamo_tracing():  # The operator in its graph checks.
        check_points((points, cameras, levels))


def _check_v2_sizes(views: Views) -> None:
    batch, points, cameras, levels, _ = views.weights.shape
    if (
        tuple(views.features.shape[:2]) != (batch, cameras)
        or tuple(views.locations.shape) != (batch, points, cameras, 2)
        or tuple(views.shapes.shape) != (levels, 2)
        or tuple(views.starts.shape) != (levels,)
        or not _has_whole_groups(views)
    ):
        raise _misfit(views, _V2_AXES)
    if not is_dynamo_tracing():  # The operator in its graph checks.
        check_points((cameras, levels))


def _has_whole_groups(views: Views) -> bool:
    channels = views.features.shape[-1]
    groups = views.weights.shape[-1]
    return groups != 0 and channels % groups == 0


def _misfit(views: Views, layout: tuple[str, ...]) -> RuntimeError:
    return RuntimeError(
        f"the shapes {_shapes_of(views)} do not fit {', '.join(layout)}, with whole groups"
    )


def _shapes_of(views: Views) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in views]
