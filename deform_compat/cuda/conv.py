"""The triton back end for ``deform_conv2d``."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from deform_compat.core.torch_state import allows_reduced_matmul
from deform_compat.cuda import launch
from deform_compat.cuda.backend import TritonWindowBackend
from deform_compat.cuda.requirements import lacks_tensor_cores
from deform_compat.cuda.tiling import Layer, Tiling, ceil_div, conv_tiling
from deform_compat.operators.backend import Rounding
from deform_compat.operators.base import Tensors
from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.conv.samples import random_conv

# The backward takes as many images at once as fit this, which is about a large GPU's L2 cache.
_SCRATCH_BYTES = 32 * 2**20
# Enough to fill a large GPU several times. More would only add to the weight more often.
_WEIGHT_GRADIENT_PROGRAMS = 1024


class TritonConv(TritonWindowBackend[ConvCall]):
    def layer(self, call: ConvCall) -> Layer:
        channels, groups = (
            (call.input.shape[1], call.weight.shape[0]),
            (call.groups, call.offset_groups),
        )
        return Layer(*channels, call.window.kernel, call.taps, *groups, self.arithmetic(call))

    def rounding(self, call: ConvCall) -> Rounding:
        # Most AMD GPUs have no TF32, and Triton refuses to compile it for them.
        has_tf32 = call.input.is_cuda and not torch.version.hip
        return Rounding(products=has_tf32 and allows_reduced_matmul("cuda"))

    def yields(self, call: ConvCall) -> bool:
        return lacks_tensor_cores(call.input.device)

    def arithmetic(self, call: ConvCall) -> str:
        """Without tensor cores, the tiles for half types would spill kilobytes for each thread."""
        return "ieee" if lacks_tensor_cores(call.input.device) else super().arithmetic(call)

    def sample_like(self, call: ConvCall, **options: Any) -> ConvCall:
        return random_conv(
            in_channels=call.input.shape[1],
            out_channels=call.weight.shape[0],
            groups=call.groups,
            offset_groups=call.offset_groups,
            **options,
        )

    def forward(self, call: ConvCall) -> Tensor:
        from deform_compat.cuda.kernels.conv import conv_forward

        tiling = conv_tiling("conv_forward", self.layer(call))
        output = call.input.new_empty(call.output_shape)
        launch.start(
            conv_forward,
            launch.pixel_tiles(call, tiling) * tiling.bundles * tiling.output_tiles,
            tiling,
            *_sampled(call),
            launch.channels_last(call.weight),
            None if call.bias is None else call.bias.contiguous(),
            output,
            launch.packed_sizes(call),
        )
        return output

    def backward(self, call: ConvCall, grad: Tensor, wanted: Sequence[bool]) -> Tensors:
        want_input, want_offset, want_weight, want_bias, want_mask = (
            bool(want) and tensor is not None for want, tensor in zip(wanted, call.tensors)
        )
        layer = self.layer(call)
        weight = launch.channels_last(call.weight)
        grad_weight = launch.gradient_buffer(weight, want_weight, summed=True)
        sampling = _SamplingGradients(call, layer, (want_input, want_offset, want_mask))
        if want_weight or any(sampling.wanted):
            for images in _batch_slices(call):
                part = _images_of(call, images)
                tensors = (launch.channels_last(grad[images]), *_sampled(part))
                if want_weight:
                    _add_weight_gradient(part, layer, tensors, grad_weight)
                if any(sampling.wanted):
                    sampling.compute(part, images, (*tensors, weight))
                del tensors  # before the next slice's copies are made
        grad_input, grad_offset, grad_mask = sampling.results(call)
        return (
            grad_input,
            grad_offset,
            _channels_first(grad_weight, weight.dtype) if want_weight else None,
            grad.sum((0, 2, 3), dtype=torch.float32).to(grad.dtype) if want_bias else None,
            grad_mask,
        )


class _SamplingGradients:
    """The gradients of input, offset and mask, which one kernel fills in a few images at a time."""

    def __init__(self, call: ConvCall, layer: Layer, wanted: tuple[bool, bool, bool]) -> None:
        self.wanted = wanted
        self._tiling: Tiling = conv_tiling("conv_backward", layer)
        shared = not self._tiling.run_is_offset_group
        self._input = launch.gradient_buffer(call.input, wanted[0], summed=False)
        self._offset = launch.gradient_buffer(call.offset, wanted[1], shared)
        self._mask = launch.gradient_buffer(
            call.offset if call.mask is None else call.mask, wanted[2], shared
        )

    def compute(self, part: ConvCall, images: slice, tensors: Tensors) -> None:
        from deform_compat.cuda.kernels.conv import conv_backward

        tiling, (want_input, want_offset, want_mask) = self._tiling, self.wanted
        grad_image = launch.gradient_buffer(part.input.permute(0, 2, 3, 1), want_input, summed=True)
        launch.start(
            conv_backward,
            launch.pixel_tiles(part, tiling) * tiling.bundles * tiling.blocks,
            tiling,
            *tensors,
            grad_image,
            self._offset[images] if want_offset else self._offset,
            self._mask[images] if want_mask else self._mask,
            launch.packed_flags(self.wanted),
            launch.packed_sizes(part),
            zero_edge=part.zero_edge,
        )
        if want_input:
            self._input[images].copy_(grad_image.permute(0, 3, 1, 2))

    def results(self, call: ConvCall) -> Tensors:
        buffers = (self._input, self._offset, self._mask)
        return tuple(
            buffer.to(tensor.dtype) if want and tensor is not None else None
            for buffer, tensor, want in zip(buffers, (*call.tensors[:2], call.mask), self.wanted)
        )


def _add_weight_gradient(part: ConvCall, layer: Layer, tensors: Tensors, total: Tensor) -> None:
    from deform_compat.cuda.kernels.conv import conv_weight_gradient

    tiling = conv_tiling("conv_weight_gradient", layer)
    weight_tiles = tiling.taps * tiling.output_tiles * tiling.blocks * tiling.bundles
    sharers = min(
        ceil_div(_WEIGHT_GRADIENT_PROGRAMS, weight_tiles), launch.pixel_tiles(part, tiling)
    )
    programs = sharers * weight_tiles
    launch.start(conv_weight_gradient, programs, tiling, *tensors, total, launch.packed_sizes(part))


def _sampled(call: ConvCall) -> Tensors:
    mask = None if call.mask is None else call.mask.contiguous()
    return launch.channels_last(call.input), call.offset.contiguous(), mask


def _channels_first(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.permute(0, 3, 1, 2).to(dtype, memory_format=torch.contiguous_format)


def _batch_slices(call: ConvCall) -> Iterator[slice]:
    """Evenly sized. An image needs channels-last copies, and float32 sums for its gradient."""
    batch, outputs, rows, columns = call.output_shape
    values, size = call.input.numel() // batch, call.input.element_size()
    image_bytes = values * (size + 4) + outputs * rows * columns * size
    count = ceil_div(batch, ceil_div(batch, max(_SCRATCH_BYTES // image_bytes, 1)))
    return (slice(first, first + count) for first in range(0, batch, count))


def _images_of(call: ConvCall, images: slice) -> ConvCall:
    mask = None if call.mask is None else call.mask[images]
    return call._replace(input=call.input[images], offset=call.offset[images], mask=mask)


BACKEND = TritonConv()
