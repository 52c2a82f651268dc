"""The pooling of mmdet 1.x and its copies. It is DCNv2's, but writes its results into buffers."""

from torch import Tensor

from deform_compat.core.arguments import check_like
from deform_compat.core.torch_state import overwrite, untraced
from deform_compat.extensions import pooling
from deform_compat.extensions.entry_points.facts import Kind, Table, entry_point
from deform_compat.extensions.roi_pooling.layout import PoolTensors
from deform_compat.extensions.roi_pooling.position_sensitive import PositionSensitive


@entry_point(Kind.FORWARD, results=("output",), tallies=("count",), boxes=("rois",))
def deform_psroi_pooling_forward(
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    output: Tensor,
    count: Tensor,
    no_trans: bool,
    spatial_scale: float,
    output_dim: int,
    group_size: int,
    pooled_size: int,
    part_size: int,
    sample_per_part: int,
    trans_std: float,
) -> None:
    """Overwrites ``output`` and ``count``."""
    options = PositionSensitive(
        no_trans,
        spatial_scale,
        output_dim,
        group_size,
        pooled_size,
        part_size,
        sample_per_part,
        trans_std,
    )
    pooled = pooling.position_sensitive_forward(PoolTensors(input, rois, offset), options)
    with untraced():
        check_like("output", output, pooled.output)
        check_like("count", count, pooled.samples)
    overwrite(output, pooled.output)
    overwrite(count, pooled.samples)


# It is not compared, since upstream's offset gradient differs from ours at a map's edge.
@entry_point(
    Kind.BACKWARD, results=("grad_input", "grad_offset"), is_compared=False, is_differentiable=False
)
def deform_psroi_pooling_backward(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    count: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    no_trans: bool,
    spatial_scale: float,
    output_dim: int,
    group_size: int,
    pooled_size: int,
    part_size: int,
    sample_per_part: int,
    trans_std: float,
) -> None:
    """Adds to ``grad_input`` and ``grad_offset``."""
    options = PositionSensitive(
        no_trans,
        spatial_scale,
        output_dim,
        group_size,
        pooled_size,
        part_size,
        sample_per_part,
        trans_std,
    )
    tensors = PoolTensors(input, rois, offset)
    found = pooling.position_sensitive_backward(tensors, options, grad_output)
    check_like("grad_input", grad_input, found.input)
    if found.offset is not None:
        check_like("grad_offset", grad_offset, found.offset)
        grad_offset.add_(found.offset)
    grad_input.add_(found.input)


BY_NAME: Table = {
    "deform_psroi_pooling_forward": deform_psroi_pooling_forward,
    "deform_psroi_pooling_backward": deform_psroi_pooling_backward,
}
