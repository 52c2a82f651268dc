"""The triton back end for ``deform_aggregate``."""

from typing import Any

from torch import Tensor

from deform_compat.cuda import launch
from deform_compat.cuda.backend import TritonWindowBackend
from deform_compat.cuda.requirements import backward_mode
from deform_compat.cuda.sums import Sums, units_for
from deform_compat.cuda.tiling import Specialization, gather_tiling
from deform_compat.operators.aggregate.call import AggregateCall, whole_scale
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.base import Gradients, Wanted, by_shapes


class TritonAggregate(TritonWindowBackend[AggregateCall]):
    def layer(self, call: AggregateCall, *mode: bool) -> Specialization:
        channels, kernel = call.input.shape[3], call.window.kernel
        return Specialization(channels, channels, kernel, call.taps, 1, call.groups, "ieee", *mode)

    def sample_like(self, call: AggregateCall, **options: Any) -> AggregateCall:
        return random_aggregate(
            call.input.shape[3], call.groups, 0.75, call.remove_center, **options
        )

    def forward(self, call: AggregateCall) -> Tensor:
        output, (tiling, grid, numbers) = call.input.new_empty(call.output_shape), _plan(call)
        kernel = launch.kernel("aggregate", "forward")
        launch.start(kernel, grid, (*_sampled(call), output), numbers, tiling)
        return output

    def backward(self, call: AggregateCall, grad: Tensor, wanted: Wanted) -> Gradients:
        units = units_for((grad, call.mask), call.mask.numel())
        tiling, grid, numbers = _plan(call, *backward_mode(grad))
        names = call.operator.names
        sums = Sums(call.tensors, [name in wanted for name in names], tiling, units)
        tensors = (launch.vector_loadable(grad), *_sampled(call), sums.tensors)
        kernel = launch.kernel("aggregate", "backward")
        launch.start(kernel, grid, tensors, (sums.flags, *numbers), call.zero_edge, tiling)
        return dict(zip(names, sums.results()))


@by_shapes
def _plan(call: AggregateCall, *mode: bool) -> tuple[Any, Any, Any]:
    layer = BACKEND.layer(call, *mode)
    tiling, scales = gather_tiling(layer), (call.offset_scale, *launch.packed(whole_scale(call)))
    grid = launch.pixel_tiles(call, tiling) * tiling.blocks, 1
    return tiling, grid, (scales, launch.packed_sizes(call))


def _sampled(call: AggregateCall) -> tuple[Tensor, Tensor, Tensor]:
    return launch.vector_loadable(call.input), call.offset.contiguous(), call.mask.contiguous()


BACKEND = TritonAggregate()
