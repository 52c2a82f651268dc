"""``DCNv4.functions.dcnv4_func``."""

from deform_compat.extensions.entry_points.dcnv4 import dcnv4_apply
from deform_compat.extensions.entry_points.exposing import expose


class DCNv4Function:
    """It is no ``torch.autograd.Function``, which would hide the operator from exporters."""

    apply = staticmethod(expose(dcnv4_apply, __name__, "DCNv4Function.apply"))
