"""``DCNv4.functions.dcnv4_func``."""

from deform_compat.extensions.adapters import adapter
from deform_compat.extensions.aggregation import GEOMETRY, forward

# Upstream's scripts append launch settings for its CUDA kernel.
_TUNING = " ".join(f"ignored_{number}?" for number in range(6))
_PARAMETERS = f"input offset_mask {GEOMETRY} im2col_step remove_center {_TUNING}"


class DCNv4Function:
    """Not a ``torch.autograd.Function``, which would hide the operator from exporters."""

    apply = staticmethod(adapter(__name__, "DCNv4Function.apply", forward, _PARAMETERS))
