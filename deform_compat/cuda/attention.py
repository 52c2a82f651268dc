"""The triton back end for ``deform_attention``."""

import itertools
from typing import Any

from torch import Tensor

from deform_compat.cuda import launch
from deform_compat.cuda.backend import TritonBackend
from deform_compat.cuda.tiling import Specialization, Tiling, aggregate_tiling, ceil_div
from deform_compat.operators.attention.call import AttentionCall
from deform_compat.operators.attention.samples import Heads
from deform_compat.operators.base import Gradients, Tensors, Wanted


class TritonAttention(TritonBackend[AttentionCall]):
    def layer(self, call: AttentionCall) -> Heads:
        return Heads.of(call)

    def most_pixels(self, call: AttentionCall) -> int:
        return call.value.shape[0] * max(call.value.shape[1], call.locations.shape[1])

    def tiny_call(self, call: AttentionCall) -> AttentionCall:
        return Heads.of(call).sample(device=call.value.device)._replace(skips_nan=call.skips_nan)

    def forward(self, call: AttentionCall) -> Tensor:
        from deform_compat.cuda.kernels.attention import attention_forward

        output = call.value.new_empty(call.output_shape)
        _start(attention_forward, call, *_sampled(call), output)
        return output

    def backward(self, call: AttentionCall, grad: Tensor, wanted: Wanted) -> Gradients:
        from deform_compat.cuda.kernels.attention import attention_backward

        buffers, flags = launch.sampling_gradients(call, wanted, _tiling(call))
        tensors = (launch.vector_loadable(grad), *_sampled(call), *buffers.values())
        _start(attention_backward, call, *tensors, flags)
        return buffers


def _tiling(call: AttentionCall) -> Tiling:
    channels, heads = call.output_shape[2], call.value.shape[2]
    return aggregate_tiling(
        Specialization(channels, channels, (1, 1), sum(call.points), 1, heads, "ieee")
    )


def _sampled(call: AttentionCall) -> Tensors:
    value, *others = call.tensors
    return launch.vector_loadable(value), *(tensor.contiguous() for tensor in others)


def _start(kernel: Any, call: AttentionCall, *arguments: Any) -> None:
    """The queries are one row of outputs. There is no window, and the kernel reads the levels."""
    tiling, (images, queries, _) = _tiling(call), call.output_shape
    sizes = launch.packed(images * queries, call.value.shape[1], 0, 0, 1, queries, *[0] * 6)
    programs = ceil_div(images * queries, tiling.tile_pixels) * tiling.blocks
    ends = tuple(itertools.accumulate(call.points))
    launch.start(kernel, programs, tiling, *arguments, sizes, ends=ends, skips_nan=call.skips_nan)


BACKEND = TritonAttention()
