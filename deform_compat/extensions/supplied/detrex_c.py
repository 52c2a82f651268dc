"""``detrex._C``."""

from deform_compat.extensions import aggregation, attention
from deform_compat.extensions.adapters import define

define(
    globals(),
    ms_deform_attn_forward=attention.FORWARD,
    ms_deform_attn_backward=attention.BACKWARD,
    dcnv3_forward=aggregation.V3_FORWARD,
    dcnv3_backward=aggregation.V3_BACKWARD,
)
