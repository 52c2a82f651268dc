"""The functions whose names mean the same in every extension that has them."""

import re

from deform_compat.extensions import aggregation, attention, convolution, multi_view, pooling
from deform_compat.extensions.adapters import WINDOW, Row

_BUFFERED = convolution.BUFFERED | pooling.BUFFERED
_DCN_V2 = "input weight bias offset mask"

ROWS: dict[str, Row] = {
    **_BUFFERED,
    # mmdet 1.x and its copies put the build into the name, in either place.
    **{
        alias: row
        for name, row in _BUFFERED.items()
        for build in ("cuda", "cpu")
        for alias in (f"{name}_{build}", re.sub("_(?=forward|backward)", f"_{build}_", name))
    },
    "deform_conv_backward_filter": _BUFFERED["deform_conv_backward_parameters"],  # detectron2's
    "ms_deform_attn_forward": attention.FORWARD,
    "ms_deform_attn_backward": attention.BACKWARD,
    "deformable_aggregation_forward": multi_view.FORWARD,
    "deformable_aggregation_backward": multi_view.BACKWARD,
    "dcnv3_forward": aggregation.V3_FORWARD,
    "dcnv3_backward": aggregation.V3_BACKWARD,
    "dcn_v2_forward": (convolution.forward, f"{_DCN_V2} {WINDOW} deformable_group"),
    "dcn_v2_backward": (
        convolution.backward_returning("input offset mask weight bias"),
        f"{_DCN_V2} grad_output {WINDOW} deformable_group",
    ),
    "dcn_v2_psroi_pooling_forward": pooling.PSROI_FORWARD,
    "dcn_v2_psroi_pooling_backward": pooling.PSROI_BACKWARD,
}
