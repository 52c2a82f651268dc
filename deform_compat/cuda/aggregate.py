"""The triton back end for ``deform_aggregate``."""

from torch import Tensor

from deform_compat.cuda.arguments import OffsetScale, pack
from deform_compat.cuda.gather import TritonGather
from deform_compat.cuda.launch import Launch
from deform_compat.cuda.layout import vector_loadable
from deform_compat.cuda.sums import Sampled, SampledNames
from deform_compat.cuda.tiling import NO_SUMMATION, Specialization, Summation, gather_tiling
from deform_compat.cuda.window import TritonWindowBackend, call_sizes, pixel_tiles, tiny_window
from deform_compat.operators.aggregate.call import AggregateCall, whole_scale
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.plans import by_shapes

_PROBE_SCALE = 0.75  # Every scale runs the same kernels.


class TritonAggregate(TritonWindowBackend[AggregateCall], TritonGather[AggregateCall]):
    sampled_names = SampledNames(image="input", offset="offset", mask="mask")

    def layer(self, call: AggregateCall) -> Specialization:
        return _layer(call, NO_SUMMATION)

    def tiny_call(self, call: AggregateCall) -> AggregateCall:
        tiny = random_aggregate(
            channels=call.input.shape[3],
            groups=call.groups,
            offset_scale=_PROBE_SCALE,
            remove_center=call.remove_center,
            **tiny_window(call),
        )
        return tiny._replace(zero_edge=call.zero_edge)

    def sampled(self, call: AggregateCall) -> Sampled:
        return Sampled(call.input, call.offset, call.mask)

    def operands(self, call: AggregateCall) -> tuple[Tensor, ...]:
        return vector_loadable(call.input), call.offset.contiguous(), call.mask.contiguous()

    def forward_launch(self, call: AggregateCall) -> Launch:
        return _forward_launch(call)

    def backward_launch(self, call: AggregateCall, summation: Summation) -> Launch:
        return _backward_launch(call, summation)


def _layer(call: AggregateCall, summation: Summation) -> Specialization:
    channels = call.input.shape[3]
    return Specialization(
        channels=channels,
        outputs=channels,
        kernel=call.window.kernel,
        taps=call.taps,
        groups=1,
        offset_groups=call.groups,
        arithmetic="ieee",
        summation=summation,
    )


@by_shapes
def _forward_launch(call: AggregateCall) -> Launch:
    from deform_compat.cuda.kernels.aggregate import aggregate_forward  # This imports Triton.

    tiling = gather_tiling(_layer(call, NO_SUMMATION))
    grid = (pixel_tiles(call, tiling) * tiling.blocks, 1)
    return Launch(aggregate_forward, grid, _numbers(call), constants=(), tiling=tiling)


@by_shapes
def _backward_launch(call: AggregateCall, summation: Summation) -> Launch:
    from deform_compat.cuda.kernels.aggregate import aggregate_backward

    tiling = gather_tiling(_layer(call, summation))
    grid = (pixel_tiles(call, tiling) * tiling.blocks, 1)
    constants = (call.zero_edge,)
    return Launch(aggregate_backward, grid, _numbers(call), constants, tiling)


def _numbers(call: AggregateCall) -> tuple[tuple[float, ...], ...]:
    scale = OffsetScale(call.offset_scale, packed_whole=pack(abs(whole_scale(call))))
    return tuple(scale), call_sizes(call).packed()


BACKEND = TritonAggregate()
