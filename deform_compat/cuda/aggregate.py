"""The triton back end for ``deform_aggregate``."""

from typing import Any

from torch import Tensor

from deform_compat.cuda import launch
from deform_compat.cuda.backend import TritonWindowBackend
from deform_compat.cuda.tiling import Specialization, aggregate_tiling
from deform_compat.operators.aggregate.call import AggregateCall, whole_scale
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.base import Gradients, Wanted


class TritonAggregate(TritonWindowBackend[AggregateCall]):
    def layer(self, call: AggregateCall) -> Specialization:
        channels, kernel = call.input.shape[3], call.window.kernel
        return Specialization(
            channels, channels, kernel, call.taps, 1, call.groups, self.arithmetic(call)
        )

    def sample_like(self, call: AggregateCall, **options: Any) -> AggregateCall:
        return random_aggregate(
            channels=call.input.shape[3],
            groups=call.groups,
            offset_scale=0.75,
            remove_center=call.remove_center,
            **options,
        )

    def forward(self, call: AggregateCall) -> Tensor:
        from deform_compat.cuda.kernels.aggregate import aggregate_forward

        tiling = aggregate_tiling(self.layer(call))
        output = call.input.new_empty(call.output_shape)
        launch.start(
            aggregate_forward,
            launch.pixel_tiles(call, tiling) * tiling.blocks,
            tiling,
            *_sampled(call),
            output,
            (call.offset_scale, *launch.packed(whole_scale(call))),
            launch.packed_sizes(call),
        )
        return output

    def backward(self, call: AggregateCall, grad: Tensor, wanted: Wanted) -> Gradients:
        from deform_compat.cuda.kernels.aggregate import aggregate_backward

        tiling = aggregate_tiling(self.layer(call))
        buffers, flags = launch.sampling_gradients(call, wanted, tiling)
        launch.start(
            aggregate_backward,
            launch.pixel_tiles(call, tiling) * tiling.blocks,
            tiling,
            launch.vector_loadable(grad),
            *_sampled(call),
            *buffers.values(),
            flags,
            (call.offset_scale, *launch.packed(whole_scale(call))),
            launch.packed_sizes(call),
            zero_edge=call.zero_edge,
        )
        return buffers


def _sampled(call: AggregateCall) -> tuple[Tensor, Tensor, Tensor]:
    return launch.vector_loadable(call.input), call.offset.contiguous(), call.mask.contiguous()


BACKEND = TritonAggregate()
