"""The triton back end for ``deform_conv2d``."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from deform_compat.core.device import device_of
from deform_compat.cuda import launch
from deform_compat.cuda.backend import TritonWindowBackend
from deform_compat.cuda.requirements import lacks_tensor_cores
from deform_compat.cuda.tiling import Specialization, ceil_div, conv_tiling
from deform_compat.operators.backend import Rounding
from deform_compat.operators.base import Gradients, Tensors, Wanted, by_name
from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.conv.samples import random_conv

_SAMPLED = ("input", "offset", "mask")  # one kernel gives their gradients
# The backward takes as many images at once as fit this, which is about a large GPU's L2 cache.
_SCRATCH_BYTES = 32 * 2**20
# Enough to fill a large GPU several times. More would only add to the weight more often.
_WEIGHT_GRADIENT_PROGRAMS = 1024


class TritonConv(TritonWindowBackend[ConvCall]):
    def layer(self, call: ConvCall) -> Specialization:
        channels = call.input.shape[1], call.weight.shape[0]
        groups, kernel = (call.groups, call.offset_groups), call.window.kernel
        return Specialization(*channels, kernel, call.taps, *groups, self.arithmetic(call))

    def rounding(self, call: ConvCall) -> Rounding:
        # Most AMD GPUs have no TF32, and Triton refuses to compile it for them.
        has_tf32 = call.input.is_cuda and not torch.version.hip
        return Rounding(products=has_tf32 and device_of(call.input).reduces_matmul())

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

    def backward(self, call: ConvCall, grad: Tensor, wanted: Wanted) -> Gradients:
        layer, weight = self.layer(call), launch.channels_last(call.weight)
        shared = not conv_tiling("conv_backward", layer).run_is_offset_group
        grad_weight = launch.gradient_buffer(weight, "weight" in wanted, summed=True)
        found = {
            name: launch.gradient_buffer(
                by_name(call).get(name, call.offset), name in wanted, summed
            )
            for name, summed in zip(_SAMPLED, (False, shared, shared))
        }
        for images in _batch_slices(call) if set(wanted) - {"bias"} else ():
            part = _images_of(call, images)
            tensors = (launch.channels_last(grad[images]), *_sampled(part))
            if "weight" in wanted:
                _add_weight_gradient(part, layer, tensors, grad_weight)
            if any(name in wanted for name in _SAMPLED):
                buffers = {
                    k: buffer[images] if k in wanted else buffer for k, buffer in found.items()
                }
                _sampling_gradients(part, layer, (*tensors, weight), buffers, wanted)
            del tensors  # before the next slice's copies are made
        if "weight" in wanted:
            by_channel = grad_weight.permute(0, 3, 1, 2)
            found["weight"] = by_channel.to(weight.dtype, memory_format=torch.contiguous_format)
        if "bias" in wanted:
            found["bias"] = grad.sum((0, 2, 3), dtype=torch.float32)
        return found


def _sampling_gradients(
    part: ConvCall, layer: Specialization, tensors: Tensors, buffers: Gradients, wanted: Wanted
) -> None:
    from deform_compat.cuda.kernels.conv import conv_backward

    tiling = conv_tiling("conv_backward", layer)
    image = launch.gradient_buffer(part.input.permute(0, 2, 3, 1), "input" in wanted, summed=True)
    launch.start(
        conv_backward,
        launch.pixel_tiles(part, tiling) * tiling.bundles * tiling.blocks,
        tiling,
        *(*tensors, image, buffers["offset"], buffers["mask"]),
        launch.packed_flags([name in wanted for name in _SAMPLED]),
        launch.packed_sizes(part),
        zero_edge=part.zero_edge,
    )
    if "input" in wanted:
        buffers["input"].copy_(image.permute(0, 3, 1, 2))


def _add_weight_gradient(
    part: ConvCall, layer: Specialization, tensors: Tensors, total: Tensor
) -> None:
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
