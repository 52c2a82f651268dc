"""The triton back end for ``deform_attention``."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from torch import Tensor

from deform_compat.core.cutting import ceil_div
from deform_compat.cuda.arguments import CallSizes
from deform_compat.cuda.gather import TritonGather
from deform_compat.cuda.launch import Launch
from deform_compat.cuda.layout import vector_loadable
from deform_compat.cuda.sums import Sampled, SampledNames
from deform_compat.cuda.tiling import NO_SUMMATION, Specialization, Summation, gather_tiling
from deform_compat.operators.attention.call import AttentionCall
from deform_compat.operators.attention.samples import Heads
from deform_compat.operators.plans import by_shapes

if TYPE_CHECKING:
    from triton import JITFunction


class TritonAttention(TritonGather[AttentionCall]):
    sampled_names = SampledNames(image="value", offset="locations", mask="weights")

    def layer(self, call: AttentionCall) -> Heads:
        return Heads.of(call)

    def follows_extensions(self, call: AttentionCall) -> bool:
        return call.skips_nan

    def most_pixels(self, call: AttentionCall) -> int:
        images, pixels = call.value.shape[:2]
        queries = call.locations.shape[1]
        return images * max(pixels, queries)

    def tiny_call(self, call: AttentionCall) -> AttentionCall:
        tiny = Heads.of(call).sample(device=call.value.device)
        return tiny._replace(skips_nan=call.skips_nan)

    def sampled(self, call: AttentionCall) -> Sampled:
        return Sampled(image=call.value, offset=call.locations, mask=call.weights)

    def operands(self, call: AttentionCall) -> tuple[Tensor, ...]:
        return (
            vector_loadable(call.value),
            call.spatial_shapes.contiguous(),
            call.locations.contiguous(),
            call.weights.contiguous(),
        )

    def forward_launch(self, call: AttentionCall) -> Launch:
        return _forward_launch(call)

    def backward_launch(self, call: AttentionCall, summation: Summation) -> Launch:
        return _backward_launch(call, summation)


@by_shapes
def _forward_launch(call: AttentionCall) -> Launch:
    from deform_compat.cuda.kernels.attention import attention_forward  # This imports Triton.

    return _launch_of(attention_forward, call, NO_SUMMATION)


@by_shapes
def _backward_launch(call: AttentionCall, summation: Summation) -> Launch:
    from deform_compat.cuda.kernels.attention import attention_backward

    return _launch_of(attention_backward, call, summation)


def _launch_of(kernel: JITFunction, call: AttentionCall, summation: Summation) -> Launch:
    """Attention is tiled as an aggregation whose output is one line of queries in each image."""
    images, queries, channels = call.output_shape
    layer = Specialization(
        channels=channels,
        outputs=channels,
        kernel=(1, 1),
        taps=sum(call.points),
        groups=1,
        offset_groups=Heads.of(call).heads,
        arithmetic="ieee",
        summation=summation,
    )
    tiling = gather_tiling(layer)
    sizes = CallSizes(
        pixels=images * queries,
        image_pixels=call.value.shape[1],
        # The kernel reads these three for each level.
        height=0,
        width=0,
        start=0,
        out_height=1,
        out_width=queries,
    )
    ends = tuple(itertools.accumulate(call.points))
    return Launch(
        kernel,
        grid=(ceil_div(sizes.pixels, tiling.tile_pixels) * tiling.blocks, 1),
        numbers=(sizes.packed(),),
        constants=(ends, call.skips_nan),
        tiling=tiling,
    )


BACKEND = TritonAttention()
