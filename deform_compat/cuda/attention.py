"""The triton back end for ``deform_attention``."""

import itertools
from typing import Any

from torch import Tensor

from deform_compat.cuda import launch
from deform_compat.cuda.backend import TritonBackend
from deform_compat.cuda.requirements import backward_mode
from deform_compat.cuda.sums import Sums, units_for
from deform_compat.cuda.tiling import Specialization, ceil_div, gather_tiling
from deform_compat.operators.attention.call import AttentionCall
from deform_compat.operators.attention.samples import Heads
from deform_compat.operators.base import Gradients, Tensors, Wanted, by_shapes

_DIFFERENTIABLE = ("value", "locations", "weights")


class TritonAttention(TritonBackend[AttentionCall]):
    def layer(self, call: AttentionCall) -> Heads:
        return Heads.of(call)

    def most_pixels(self, call: AttentionCall) -> int:
        return call.value.shape[0] * max(call.value.shape[1], call.locations.shape[1])

    def tiny_call(self, call: AttentionCall) -> AttentionCall:
        return Heads.of(call).sample(device=call.value.device)._replace(skips_nan=call.skips_nan)

    def forward(self, call: AttentionCall) -> Tensor:
        output, (grid, sizes, constants) = call.value.new_empty(call.output_shape), _plan(call)
        kernel = launch.kernel("attention", "forward")
        launch.start(kernel, grid, (*_sampled(call), output), (sizes,), *constants)
        return output

    def backward(self, call: AttentionCall, grad: Tensor, wanted: Wanted) -> Gradients:
        units = units_for((grad, call.weights), call.weights.numel())
        grid, sizes, constants = _plan(call, *backward_mode(grad))
        flags = [name in wanted for name in _DIFFERENTIABLE]
        sums = Sums((call.value, call.locations, call.weights), flags, constants[-1], units)
        tensors = (launch.vector_loadable(grad), *_sampled(call), sums.tensors)
        kernel = launch.kernel("attention", "backward")
        launch.start(kernel, grid, tensors, (sums.flags, sizes), *constants)
        return dict(zip(_DIFFERENTIABLE, sums.results()))


def _sampled(call: AttentionCall) -> Tensors:
    value, *others = call.tensors
    return launch.vector_loadable(value), *(tensor.contiguous() for tensor in others)


@by_shapes
def _plan(call: AttentionCall, *mode: bool) -> tuple[Any, Any, Any]:
    """The queries are one row of outputs. There is no window, and the kernel reads the levels."""
    (images, queries, channels), (_, pixels, heads, _) = call.output_shape, call.value.shape
    ends = tuple(itertools.accumulate(call.points))
    layer = Specialization(channels, channels, (1, 1), ends[-1], 1, heads, "ieee", *mode)
    tiling = gather_tiling(layer)
    sizes = launch.packed(images * queries, pixels, 0, 0, 0, 1, queries, *[0] * 6, 1, 1)
    grid = ceil_div(images * queries, tiling.tile_pixels) * tiling.blocks, 1
    return grid, sizes, (ends, call.skips_nan, tiling)


BACKEND = TritonAttention()
