"""``MultiScaleDeformableAttention`` of Deformable-DETR, and GroundingDINO's ``_C``."""

from deform_compat.extensions.adapters import define
from deform_compat.extensions.attention import BACKWARD, FORWARD

define(globals(), ms_deform_attn_forward=FORWARD, ms_deform_attn_backward=BACKWARD)
