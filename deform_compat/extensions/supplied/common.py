"""Stands in for each extension whose functions' names mean the same in all that have them."""

from typing import NoReturn

from deform_compat.extensions import aggregation, attention, pooling, version
from deform_compat.extensions.adapters import WINDOW, define
from deform_compat.extensions.convolution import BUFFERED, backward_returning, forward
from deform_compat.process.import_hook import when_imported

if __name__ == "DCNv3":  # the finder could not know beforehand that an installed one would fail
    when_imported("pkg_resources", version.announce)

define(
    globals(),
    **BUFFERED,
    # mmdet 1.x has older names for those.
    **{f"{name}_cuda": row for name, row in BUFFERED.items() if name.startswith("deform")},
    **{name.replace("conv_", "conv_cuda_"): row for name, row in BUFFERED.items()},
    ms_deform_attn_forward=attention.FORWARD,
    ms_deform_attn_backward=attention.BACKWARD,
    dcnv3_forward=aggregation.V3_FORWARD,
    dcnv3_backward=aggregation.V3_BACKWARD,
    dcn_v2_forward=(forward, f"input weight bias offset mask {WINDOW} deformable_group"),
    dcn_v2_backward=(
        backward_returning("input offset mask weight bias"),
        f"input weight bias offset mask grad_output {WINDOW} deformable_group",
    ),
    dcn_v2_psroi_pooling_forward=pooling.PSROI_FORWARD,
    dcn_v2_psroi_pooling_backward=pooling.PSROI_BACKWARD,
)


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"module {__name__!r} has no attribute {name!r}. It is deform_compat's stand-in for an "
        f"extension, supplied because no other {__name__} was found when it was imported."
    )
