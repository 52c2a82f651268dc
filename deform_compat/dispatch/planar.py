"""Makes a back end of the convolution serve a rank that its kernels do not have."""

import math

import torch
from torch import Tensor

from deform_compat.core.dtypes import dtype_name
from deform_compat.operators.backend import Backend, Rounding
from deform_compat.operators.base import Gradients, Wanted
from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.conv.planar import planar_form

# For each dtype, the most rows at which a sample's rounded position keeps it within the tolerance.
# In float32 the position is then off by at most 2**-17, and the slope is at most twice the largest
# value. Half types have float32 positions too, but a wider tolerance.
_MOST_EXACT_ROWS = {
    torch.float64: 2**17,
    torch.float32: 2**7,
    torch.float16: 2**11,
    torch.bfloat16: 2**11,
}


class Planar(Backend[ConvCall]):
    """Gives ``backend`` the 2-D form of each call, which operators/conv/planar.py describes."""

    def __init__(self, backend: Backend[ConvCall]) -> None:
        self.backend = backend
        self.name = backend.name

    def reasons(self, call: ConvCall) -> list[str]:
        form = planar_form(call)
        most = _MOST_EXACT_ROWS.get(call.input.dtype, math.inf)  # An empty batch has any dtype.
        if form.padded_rows > most:
            return [
                f"it reads a volume as one image, which is inexact above {most} rows in "
                f"{dtype_name(call.input.dtype)}, and this one would have {form.padded_rows}"
            ]
        return self.backend.reasons(form.outline())

    def is_likely_slower(self, call: ConvCall) -> bool:
        return self.backend.is_likely_slower(call)

    def with_own_edge_rule(self, call: ConvCall) -> ConvCall:
        return self.backend.with_own_edge_rule(call)

    def rounding(self, call: ConvCall) -> Rounding:
        return self.backend.rounding(call)

    def forward(self, call: ConvCall) -> Tensor:
        form = planar_form(call)
        planar_call = form.planar(reads_edge=False)  # A sample on the edge adds nothing here.
        return form.outputs(self.backend.forward(planar_call))

    def backward(self, call: ConvCall, grad: Tensor, wanted: Wanted) -> Gradients:
        form = planar_form(call)
        planar_call = form.planar(reads_edge=not self.with_own_edge_rule(call).zero_edge)
        planar_grad = grad.new_zeros(planar_call.output_shape)
        form.outputs(planar_grad).copy_(grad)
        needed = wanted
        if "offset" in wanted and form.copies > 1:
            needed = {*wanted, "mask"}  # The slope across a volume's slices comes from the masks.
        found = self.backend.backward(planar_call, planar_grad, needed)
        return form.gradients({name: found[name] for name in needed})
