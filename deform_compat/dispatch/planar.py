"""Makes a back end of the convolution serve it in one and three dimensions too."""

from torch import Tensor

from deform_compat.operators.backend import Backend, Rounding
from deform_compat.operators.base import Gradients, Wanted
from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.conv.planar import MOST_ROWS, PlanarForm, planar_form

# The limit for a back end that adds offsets to positions in floating point. It loses more of an
# offset's fraction the further down the stacked slices a sample lies.
_MOST_ROUNDED_ROWS = 2**11


class Planar(Backend[ConvCall]):
    """Gives ``backend`` the 2-D form of each call, which operators/conv/planar.py describes."""

    def __init__(self, backend: Backend[ConvCall]) -> None:
        self.backend = backend
        self.name = backend.name

    def reasons(self, call: ConvCall) -> list[str]:
        outline = planar_form(call).outline()
        height, _ = outline.image_size
        padding, _ = outline.window.padding
        rows = height + 2 * padding
        most = _MOST_ROUNDED_ROWS if self.backend.rounding(outline).positions else MOST_ROWS
        if rows > most:
            return [f"it takes at most {most} rows in all of a volume's slices, got {rows}"]
        return self.backend.reasons(outline)

    def is_likely_slower(self, call: ConvCall) -> bool:
        return self.backend.is_likely_slower(call)

    def with_own_edge_rule(self, call: ConvCall) -> ConvCall:
        return self.backend.with_own_edge_rule(call)

    def rounding(self, call: ConvCall) -> Rounding:
        return self.backend.rounding(call)

    def forward(self, call: ConvCall) -> Tensor:
        form = planar_form(call)
        backend = self._backend_for(form)
        planar_call = form.planar(reads_edge=False)  # A sample on the edge adds nothing here.
        return form.outputs(backend.forward(planar_call))

    def backward(self, call: ConvCall, grad: Tensor, wanted: Wanted) -> Gradients:
        form = planar_form(call)
        planar_call = form.planar(reads_edge=not self.with_own_edge_rule(call).zero_edge)
        planar_grad = grad.new_zeros(planar_call.output_shape)
        form.outputs(planar_grad).copy_(grad)
        needed = wanted
        if "offset" in wanted and form.copies > 1:
            needed = {*wanted, "mask"}  # The slope across a volume's slices comes from the masks.
        found = self._backend_for(form).backward(planar_call, planar_grad, needed)
        return form.gradients({name: found[name] for name in needed})

    def _backend_for(self, form: PlanarForm) -> Backend[ConvCall]:
        return self.backend.in_halves(form.call) if form.copies > 1 else self.backend
