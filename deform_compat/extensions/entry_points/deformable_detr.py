"""``MultiScaleDeformableAttention``, the extension of Deformable-DETR and its many copies.

TrackFormer's copy has the same names, but does not take the levels' starts.
"""

from torch import Tensor

from deform_compat.extensions import attention
from deform_compat.extensions.attention import Levels, Samples
from deform_compat.extensions.entry_points.facts import Kind, Table, entry_point


@entry_point(Kind.FORWARD, locations=("sampling_locations",))
def forward_without_starts(
    value: Tensor,
    value_spatial_shapes: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    levels = Levels(value, value_spatial_shapes, starts=None)
    return attention.forward(levels, Samples(sampling_locations, attention_weights))


@entry_point(Kind.FORWARD, locations=("sampling_locations",))
def ms_deform_attn_forward(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    levels = Levels(value, value_spatial_shapes, value_level_start_index)
    return attention.forward(levels, Samples(sampling_locations, attention_weights))


@entry_point(Kind.BACKWARD, locations=("sampling_locations",))
def backward_without_starts(
    value: Tensor,
    value_spatial_shapes: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    grad_output: Tensor,
    im2col_step: int,
) -> list[Tensor]:
    levels = Levels(value, value_spatial_shapes, starts=None)
    found = attention.backward(levels, Samples(sampling_locations, attention_weights), grad_output)
    return [found.value, found.locations, found.weights]


@entry_point(Kind.BACKWARD, locations=("sampling_locations",))
def ms_deform_attn_backward(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    grad_output: Tensor,
    im2col_step: int,
) -> list[Tensor]:
    levels = Levels(value, value_spatial_shapes, value_level_start_index)
    found = attention.backward(levels, Samples(sampling_locations, attention_weights), grad_output)
    return [found.value, found.locations, found.weights]


BY_NAME: Table = {
    "ms_deform_attn_forward": ms_deform_attn_forward,
    "ms_deform_attn_backward": ms_deform_attn_backward,
}
WITHOUT_STARTS: Table = {
    "ms_deform_attn_forward": forward_without_starts,
    "ms_deform_attn_backward": backward_without_starts,
}
