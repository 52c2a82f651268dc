"""The entry points whose names mean the same in every extension that has them."""

from deform_compat.extensions.entry_points import (
    dcn_v2,
    dcnv3,
    deformable_detr,
    mmcv_convolution,
    mmdet,
    sparse4d,
)
from deform_compat.extensions.entry_points.facts import Table


def _with_names_for_each_build(table: Table) -> Table:
    """mmdet 1.x and its copies put "cuda" or "cpu" into a name, in either of two places.

    For example, there are ``deform_conv_forward_cuda`` and ``deform_conv_cuda_forward``.
    """
    extended = dict(table)
    for name, function in table.items():
        for build in ("cuda", "cpu"):
            in_the_middle = name.replace("_forward", f"_{build}_forward")
            in_the_middle = in_the_middle.replace("_backward", f"_{build}_backward")
            extended[in_the_middle] = function
            extended[f"{name}_{build}"] = function
    return extended


BY_NAME: Table = {
    **_with_names_for_each_build(mmcv_convolution.BY_NAME),
    **_with_names_for_each_build(mmdet.BY_NAME),
    # This is detectron2's name.
    "deform_conv_backward_filter": mmcv_convolution.deform_conv_backward_parameters,
    **deformable_detr.BY_NAME,
    **sparse4d.BY_NAME,
    **dcnv3.BY_NAME,
    **dcn_v2.BY_NAME,
}
