"""``DCNv4.functions.flash_deform_attn_func``."""

from deform_compat.extensions.adapters import adapter
from deform_compat.extensions.attention import LEVELS, forward

_PARAMETERS = f"{LEVELS} sampling_loc_attn im2col_step K?"


class FlashDeformAttnFunction:
    """Not a ``torch.autograd.Function``, which would hide the operator from exporters."""

    apply = staticmethod(adapter(__name__, "FlashDeformAttnFunction.apply", forward, _PARAMETERS))
