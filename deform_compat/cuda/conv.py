"""The triton back end for ``deform_conv2d``."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from deform_compat.core.cutting import ceil_div, even_slices
from deform_compat.core.device import device_of
from deform_compat.core.dtypes import HALF_DTYPES
from deform_compat.cuda import launch
from deform_compat.cuda.backend import TritonWindowBackend
from deform_compat.cuda.requirements import backward_mode, lacks_tensor_cores
from deform_compat.cuda.sums import Sums, units_for
from deform_compat.cuda.tiling import Specialization, conv_tiling
from deform_compat.operators.backend import Rounding, new_gradients
from deform_compat.operators.base import Gradients, Tensors, Wanted, by_shapes
from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.conv.samples import random_conv

_SAMPLED = ("input", "offset", "mask")  # one kernel gives their gradients
# The backward takes as many images at once as fit this, which is about a large GPU's L2 cache.
_SCRATCH_BYTES = 32 * 2**20
# Enough to fill a large GPU several times. More would only add to the weight more often.
_WEIGHT_GRADIENT_PROGRAMS = 1024
_FULL_GPU = 264  # programs: two for each multiprocessor of an H100
_SHORT_LOOP = 16  # steps, which take less than the launches that would sum their parts


class TritonConv(TritonWindowBackend[ConvCall]):
    def layer(self, call: ConvCall) -> Specialization:
        return _layer(call, self._arithmetic(call))

    def rounding(self, call: ConvCall) -> Rounding:
        # Most AMD GPUs have no TF32, and Triton refuses to compile it for them.
        has_tf32 = call.input.is_cuda and not torch.version.hip
        return Rounding(products=has_tf32 and device_of(call.input).reduces_matmul())

    def yields(self, call: ConvCall) -> bool:
        return lacks_tensor_cores(call.input.device)

    def _arithmetic(self, call: ConvCall) -> str:
        if lacks_tensor_cores(call.input.device):  # the tiles for half types would spill kilobytes
            return "ieee"
        if call.input.dtype in HALF_DTYPES:
            return "half"
        return "tf32" if self.rounding(call).products else "ieee"

    def sample_like(self, call: ConvCall, **options: Any) -> ConvCall:
        channels = call.input.shape[1], call.weight.shape[0]
        return random_conv(*channels, call.groups, call.offset_groups, **options)

    def forward(self, call: ConvCall) -> Tensor:
        tiling, grid, sizes, shape = _forward_plan(call, self._arithmetic(call))
        output = call.input.new_empty(call.output_shape)
        parts = output.new_empty(shape, dtype=torch.float32) if shape else _unused(output.device)
        bias = None if call.bias is None else call.bias.contiguous()
        tensors = (*_sampled(call), launch.channels_last(call.weight), bias, output, parts)
        launch.start(launch.kernel("conv", "forward"), grid, tensors, (sizes,), tiling)
        return output.copy_(parts.sum(dim=0).permute(0, 3, 1, 2)) if shape else output

    def backward(self, call: ConvCall, grad: Tensor, wanted: Wanted) -> Gradients:
        units = units_for((grad, call.weight, call.mask), grad.numel() * call.taps)
        mode = (self._arithmetic(call), *backward_mode(grad))
        weight, slices = launch.channels_last(call.weight), _batch_slices(call)
        if len(slices) == 1:
            found = _gradients(call, grad, weight, wanted, units, mode)
        else:
            found = new_gradients(call, [name for name in _SAMPLED if name in wanted])
            for images in slices:
                part = _images_of(call, images)
                results = _gradients(part, grad[images], weight, wanted, units, mode)
                for name, result in results.items():
                    if name != "weight":
                        found[name][images].copy_(result)
                    else:
                        found[name] = result.add_(found[name]) if name in found else result
        if "bias" in wanted:
            found["bias"] = grad.sum((0, 2, 3), dtype=torch.float32)
        return found


def _gradients(
    call: ConvCall, grad: Tensor, weight: Tensor, wanted: Wanted, units: Tensor | None, mode: Any
) -> Gradients:
    found, flags = {}, [name in wanted for name in _SAMPLED]
    _, image, offset, mask = tensors = (launch.channels_last(grad), *_sampled(call))
    if "weight" in wanted:
        tiling, grid, sizes, shape = _weight_plan(call, *mode)
        total = weight.new_zeros(shape, dtype=torch.float32)
        kernel = launch.kernel("conv", "weight_gradient")
        launch.start(kernel, grid, (*tensors, total), (sizes,), tiling)
        found["weight"] = (total.sum(dim=0) if tiling.repeatable else total).permute(0, 3, 1, 2)
    if any(flags):
        tiling, grid, sizes = _backward_plan(call, *mode)
        sums = Sums((image, offset, offset if mask is None else mask), flags, tiling, units)
        kernel, arguments = launch.kernel("conv", "backward"), (*tensors, weight, sums.tensors)
        launch.start(kernel, grid, arguments, (sums.flags, sizes), call.zero_edge, tiling)
        found.update(itertools.compress(zip(_SAMPLED, sums.results()), flags))
    if "input" in found:
        found["input"] = found["input"].permute(0, 3, 1, 2)
    return found


def _layer(call: ConvCall, *mode: Any) -> Specialization:
    channels, groups = (call.input.shape[1], len(call.weight)), (call.groups, call.offset_groups)
    return Specialization(*channels, call.window.kernel, call.taps, *groups, *mode)


@by_shapes
def _forward_plan(call: ConvCall, arithmetic: str) -> tuple[Any, ...]:
    """With the shape of its parts' sums, if it is cut into parts."""
    tiling = conv_tiling("conv_forward", _layer(call, arithmetic))
    programs = launch.pixel_tiles(call, tiling) * tiling.bundles * tiling.output_tiles
    is_short = tiling.taps * tiling.blocks <= _SHORT_LOOP
    taps = 1 if is_short else _parts(programs, tiling.taps)
    blocks = 1 if is_short else _parts(programs * taps, tiling.blocks)
    count, (images, outputs, *size) = taps * blocks, call.output_shape
    shape = (count, images, *size, outputs) if count > 1 else ()
    return tiling, (programs, count), launch.packed_sizes(call, (taps, blocks)), shape


@by_shapes
def _backward_plan(call: ConvCall, *mode: Any) -> tuple[Any, ...]:
    tiling = conv_tiling("conv_backward", _layer(call, *mode))
    programs = launch.pixel_tiles(call, tiling) * tiling.bundles * tiling.blocks
    taps = _parts(programs, tiling.taps)
    return tiling, (programs, taps), launch.packed_sizes(call, (taps, 1))


@by_shapes
def _weight_plan(call: ConvCall, *mode: Any) -> tuple[Any, ...]:
    tiling = conv_tiling("conv_weight_gradient", _layer(call, *mode))
    tiles = tiling.taps * tiling.output_tiles * tiling.blocks * tiling.bundles
    sharers = min(ceil_div(_WEIGHT_GRADIENT_PROGRAMS, tiles), launch.pixel_tiles(call, tiling))
    shape = (*[sharers] * tiling.repeatable, *call.weight.permute(0, 2, 3, 1).shape)
    return tiling, (tiles, sharers), launch.packed_sizes(call), shape


def _parts(programs: int, steps: int) -> int:
    """Into how many even parts to cut a loop, so that the GPU is full."""
    return ceil_div(steps, max(steps // ceil_div(_FULL_GPU, programs), 1))


@functools.cache
def _unused(device: torch.device) -> Tensor:
    return torch.empty(1, dtype=torch.float32, device=device)


def _sampled(call: ConvCall) -> Tensors:
    return launch.readable(call.input.permute(0, 2, 3, 1), call.offset, call.mask)


@by_shapes
def _batch_slices(call: ConvCall) -> list[slice]:
    """An image needs channels-last copies, and float32 sums for its gradient."""
    batch, outputs, rows, columns = call.output_shape
    values, size = call.input.numel() // batch, call.input.element_size()
    image_bytes = values * (size + 4) + outputs * rows * columns * size
    return even_slices(batch, max(_SCRATCH_BYTES // image_bytes, 1))


def _images_of(call: ConvCall, images: slice) -> ConvCall:
    mask = None if call.mask is None else call.mask[images]
    return call._replace(input=call.input[images], offset=call.offset[images], mask=mask)


BACKEND = TritonConv()
