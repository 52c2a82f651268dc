"""``DCNv4.ext``. Upstream's own Python package may be its parent, so no import is relative."""

from deform_compat.extensions.adapters import define, refusing
from deform_compat.extensions.aggregation import GEOMETRY, backward, forward

_FIRST, _LAST = f"input offset_mask {GEOMETRY}", "remove_center d_stride block_thread softmax"

flash_deform_attn_forward = refusing("DCNv4's flash_deform_attn_forward")
flash_deform_attn_backward = refusing("DCNv4's flash_deform_attn_backward")
define(
    globals(),
    dcnv4_forward=(forward, f"{_FIRST} im2col_step {_LAST}"),
    dcnv4_backward=(backward, f"{_FIRST} im2col_step grad_output {_LAST}"),
)
