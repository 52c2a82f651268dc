"""``_ext``, the compiled half of DCNv2, for projects that carry their own ``dcn_v2.py``."""

from typing import NoReturn

from deform_compat.extensions.adapters import WINDOW, define
from deform_compat.extensions.convolution import backward_returning, forward
from deform_compat.extensions.pooling import PSROI_BACKWARD, PSROI_FORWARD

define(
    globals(),
    dcn_v2_forward=(forward, f"input weight bias offset mask {WINDOW} deformable_group"),
    dcn_v2_backward=(
        backward_returning("input offset mask weight bias"),
        f"input weight bias offset mask grad_output {WINDOW} deformable_group",
    ),
    dcn_v2_psroi_pooling_forward=PSROI_FORWARD,
    dcn_v2_psroi_pooling_backward=PSROI_BACKWARD,
)


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"module {__name__!r} has no attribute {name!r}. It is deform_compat's stand-in for "
        f"DCNv2's extension, supplied because no other {__name__} was found when it was imported."
    )
