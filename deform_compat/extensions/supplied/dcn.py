"""``DCN``, the extension that NLSPN carries. It returns its results."""

from deform_compat.extensions.adapters import WINDOW, define
from deform_compat.extensions.convolution import backward_returning, forward
from deform_compat.extensions.pooling import PSROI_BACKWARD, PSROI_FORWARD

_GEOMETRY = f"{WINDOW} group deformable_group im2col_step"

define(
    globals(),
    deform_conv_forward=(forward, f"input weight bias offset {_GEOMETRY}"),
    deform_conv_backward=(
        backward_returning("input offset weight bias"),
        f"input weight bias offset grad_output {_GEOMETRY}",
    ),
    modulated_deform_conv_forward=(forward, f"input weight bias offset mask {_GEOMETRY}"),
    modulated_deform_conv_backward=(
        backward_returning("input offset mask weight bias"),
        f"input weight bias offset mask grad_output {_GEOMETRY}",
    ),
    deform_psroi_pooling_forward=PSROI_FORWARD,
    deform_psroi_pooling_backward=PSROI_BACKWARD,
)
