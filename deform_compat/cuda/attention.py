"""The triton back end for ``deform_attention``."""

import itertools
from typing import Any

from deform_compat.core.cutting import ceil_div
from deform_compat.cuda import launch
from deform_compat.cuda.backend import TritonGather
from deform_compat.cuda.tiling import Specialization, gather_tiling
from deform_compat.operators.attention.call import AttentionCall
from deform_compat.operators.attention.samples import Heads
from deform_compat.operators.base import by_shapes


@by_shapes
def _plan(call: AttentionCall, *mode: bool) -> tuple[Any, Any, Any]:
    """The queries are one row of outputs. There is no window, and the kernel reads the levels."""
    (images, queries, channels), (_, pixels, heads, _) = call.output_shape, call.value.shape
    ends = tuple(itertools.accumulate(call.points))
    layer = Specialization(channels, channels, (1, 1), ends[-1], 1, heads, "ieee", *mode)
    tiling = gather_tiling(layer)
    sizes = launch.packed(images * queries, pixels, 0, 0, 0, 1, queries, *[0] * 6, 1, 1)
    grid = ceil_div(images * queries, tiling.tile_pixels) * tiling.blocks, 1
    return grid, (sizes,), (ends, call.skips_nan, tiling)


class TritonAttention(TritonGather[AttentionCall]):
    differentiable = ("value", "locations", "weights")
    plan = staticmethod(_plan)

    def layer(self, call: AttentionCall) -> Heads:
        return Heads.of(call)

    def most_pixels(self, call: AttentionCall) -> int:
        return call.value.shape[0] * max(call.value.shape[1], call.locations.shape[1])

    def tiny_call(self, call: AttentionCall) -> AttentionCall:
        return Heads.of(call).sample(device=call.value.device)._replace(skips_nan=call.skips_nan)


BACKEND = TritonAttention()
