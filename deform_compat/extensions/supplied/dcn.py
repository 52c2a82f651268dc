"""``DCN``, the extension that NLSPN carries. It returns its results."""

from deform_compat.extensions.adapters import WINDOW, define
from deform_compat.extensions.convolution import returning
from deform_compat.extensions.pooling import PSROI_BACKWARD, PSROI_FORWARD

define(
    globals(),
    **returning(WINDOW),
    **returning(WINDOW, "modulated_", "mask"),
    deform_psroi_pooling_forward=PSROI_FORWARD,
    deform_psroi_pooling_backward=PSROI_BACKWARD,
)
