"""``DCNv4.ext``. Upstream's own Python package may be its parent, so no import is relative."""

from deform_compat.extensions import attention
from deform_compat.extensions.adapters import define
from deform_compat.extensions.aggregation import GEOMETRY, backward, forward

_FIRST, _LAST = f"input offset_mask {GEOMETRY}", "remove_center d_stride block_thread softmax"
_PACKED, _LAUNCH = f"{attention.LEVELS} sampling_loc_attn", "im2col_step K d_stride block_thread"

define(
    globals(),
    dcnv4_forward=(forward, f"{_FIRST} im2col_step {_LAST}"),
    dcnv4_backward=(backward, f"{_FIRST} im2col_step grad_output {_LAST}"),
    flash_deform_attn_forward=(attention.forward, f"{_PACKED} {_LAUNCH}"),
    flash_deform_attn_backward=(attention.backward, f"{_PACKED} grad_output {_LAUNCH}"),
)
