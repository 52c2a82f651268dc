"""``deformable_aggregation_ext``, the extension of Sparse4D, SparseDrive and GaussianFormer."""

from torch import Tensor

from deform_compat.extensions import multi_view
from deform_compat.extensions.attention import AttentionGradients
from deform_compat.extensions.entry_points.facts import Kind, Table, entry_point
from deform_compat.extensions.multi_view import Views


@entry_point(Kind.FORWARD, locations=("sampling_location",))
def deformable_aggregation_forward(
    mc_ms_feat: Tensor,
    spatial_shape: Tensor,
    scale_start_index: Tensor,
    sampling_location: Tensor,
    weights: Tensor,
) -> Tensor:
    views = Views(mc_ms_feat, spatial_shape, scale_start_index, sampling_location, weights)
    return multi_view.forward(views)


@entry_point(
    Kind.BACKWARD,
    results=("grad_mc_ms_feat", "grad_sampling_location", "grad_weights"),
    locations=("sampling_location",),
)
def deformable_aggregation_backward(
    mc_ms_feat: Tensor,
    spatial_shape: Tensor,
    scale_start_index: Tensor,
    sampling_location: Tensor,
    weights: Tensor,
    grad_output: Tensor,
    grad_mc_ms_feat: Tensor,
    grad_sampling_location: Tensor,
    grad_weights: Tensor,
) -> None:
    views = Views(mc_ms_feat, spatial_shape, scale_start_index, sampling_location, weights)
    buffers = AttentionGradients(grad_mc_ms_feat, grad_sampling_location, grad_weights)
    multi_view.backward_into_buffers(views, grad_output, buffers)


BY_NAME: Table = {
    "deformable_aggregation_forward": deformable_aggregation_forward,
    "deformable_aggregation_backward": deformable_aggregation_backward,
}
