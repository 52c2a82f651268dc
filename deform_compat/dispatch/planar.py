"""Makes a back end of the convolution serve it in one and three dimensions too."""

from torch import Tensor

from deform_compat.operators.backend import Backend, Rounding
from deform_compat.operators.base import Gradients, Wanted
from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.conv.planar import MOST_ROWS, planar_form

_MOST_ROUNDED_ROWS = 2**11


class Planar(Backend[ConvCall]):
    def __init__(self, backend: Backend[ConvCall]) -> None:
        self.backend, self.name = backend, backend.name

    def reasons(self, call: ConvCall) -> list[str]:
        flat = planar_form(call).outline()
        rows = flat.image_size[0] + 2 * flat.window.padding[0]
        most = _MOST_ROUNDED_ROWS if self.backend.rounding(flat).positions else MOST_ROWS
        if rows > most:
            return [f"it takes at most {most} rows in all of a volume's slices, got {rows}"]
        return self.backend.reasons(flat)

    def yields(self, call: ConvCall) -> bool:
        return self.backend.yields(call)

    def declared(self, call: ConvCall) -> ConvCall:
        return self.backend.declared(call)

    def rounding(self, call: ConvCall) -> Rounding:
        return self.backend.rounding(call)

    def forward(self, call: ConvCall) -> Tensor:
        form = planar_form(call)
        backend = self.backend.in_halves(call) if form.copies > 1 else self.backend
        return form.outputs(backend.forward(form.planar(reads_edge=False)))

    def backward(self, call: ConvCall, grad: Tensor, wanted: Wanted) -> Gradients:
        form = planar_form(call)
        flat = form.planar(reads_edge=not self.declared(call).zero_edge)
        padded = grad.new_zeros(flat.output_shape)
        form.outputs(padded).copy_(grad)
        # The slope along the slices comes from the masks.
        needed = {*wanted, "mask"} if "offset" in wanted and form.copies > 1 else wanted
        backend = self.backend.in_halves(call) if form.copies > 1 else self.backend
        found = backend.backward(flat, padded, needed)
        return form.gradients({name: found[name] for name in needed})
