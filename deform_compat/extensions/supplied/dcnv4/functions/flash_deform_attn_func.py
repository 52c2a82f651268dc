"""``DCNv4.functions.flash_deform_attn_func``."""

from deform_compat.extensions.entry_points.dcnv4 import flash_deform_attn_apply
from deform_compat.extensions.entry_points.exposing import expose


class FlashDeformAttnFunction:
    """It is no ``torch.autograd.Function``, which would hide the operator from exporters."""

    apply = staticmethod(expose(flash_deform_attn_apply, __name__, "FlashDeformAttnFunction.apply"))
