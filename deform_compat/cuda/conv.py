"""The triton back end for ``deform_conv2d`` and ``deform_conv3d``."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from deform_compat.core.device import device_of
from deform_compat.core.dtypes import HALF_DTYPES
from deform_compat.cuda import conv_plans, launch
from deform_compat.cuda.layout import (
    channels_first,
    channels_last,
    contiguous_if_given,
    copy_to_planes,
    images_channels_last,
    outputs_last,
)
from deform_compat.cuda.requirements import lacks_tensor_cores
from deform_compat.cuda.sums import Sampled, SampledNames, Sums, summation_on, units_for
from deform_compat.cuda.tiling import Arithmetic, Specialization, Summation
from deform_compat.cuda.window import TritonWindowBackend, tiny_window
from deform_compat.operators.backend import Rounding, new_gradients
from deform_compat.operators.base import Gradients, Wanted
from deform_compat.operators.conv.call import ConvCall, other_than_channels
from deform_compat.operators.conv.samples import random_conv

# One kernel gives the gradients of these three, and another gives the weight's.
_SAMPLED = SampledNames(image="input", offset="offset", mask="mask")


class _Operands(NamedTuple):
    """The tensors that all three kernels sample from, in their order and layout."""

    image: Tensor
    offset: Tensor
    mask: Tensor | None


class _Backward(NamedTuple):
    """What the backward's launches share, whichever images they take."""

    wanted: Wanted
    weight: Tensor  # It is channels-last.
    units: Tensor | None
    arithmetic: Arithmetic
    summation: Summation


class TritonConv(TritonWindowBackend[ConvCall]):
    ranks = (2, 3)

    def layer(self, call: ConvCall) -> Specialization:
        return conv_plans.specialization_of(call, self._arithmetic(call))

    def rounding(self, call: ConvCall) -> Rounding:
        # Most AMD GPUs have no TF32, and Triton refuses to compile it for them.
        has_tf32 = call.input.is_cuda and not torch.version.hip
        return Rounding(products=has_tf32 and device_of(call.input).reduces_matmul())

    def is_likely_slower(self, call: ConvCall) -> bool:
        return lacks_tensor_cores(call.input.device)

    def _arithmetic(self, call: ConvCall) -> Arithmetic:
        if lacks_tensor_cores(call.input.device):
            return "ieee"  # There the tiles for half types would spill kilobytes of registers.
        if call.input.dtype in HALF_DTYPES:
            return "half"
        return "tf32" if self.rounding(call).products else "ieee"

    def tiny_call(self, call: ConvCall) -> ConvCall:
        tiny = random_conv(
            in_channels=call.input.shape[1],
            out_channels=call.weight.shape[0],
            groups=call.groups,
            offset_groups=call.offset_groups,
            rank=len(call.window.kernel),
            **tiny_window(call),
        )
        return tiny._replace(zero_edge=call.zero_edge)

    def forward(self, call: ConvCall) -> Tensor:
        plan = conv_plans.forward_plan(call, self._arithmetic(call))
        output = call.input.new_empty(call.output_shape)
        if plan.partial_sums_shape is None:
            partial_sums = _no_partial_sums(output.device)
        else:
            partial_sums = output.new_empty(plan.partial_sums_shape, dtype=torch.float32)
        bias = contiguous_if_given(call.bias)
        operands = _operands(call)
        if plan.launch.tiling.weight_has_outputs_last:
            weight = outputs_last(call.weight)
        else:
            weight = channels_last(call.weight)
        launch.start(plan.launch, *operands, weight, bias, output, partial_sums)
        if plan.partial_sums_shape is not None:
            output.copy_(channels_first(partial_sums.sum(dim=0)))
        return output

    def backward(self, call: ConvCall, grad: Tensor, wanted: Wanted) -> Gradients:
        shared = _Backward(
            wanted=wanted,
            units=units_for((grad, call.weight, call.mask), terms=grad.numel() * call.taps),
            weight=channels_last(call.weight),
            arithmetic=self._arithmetic(call),
            summation=summation_on(grad.device),
        )
        slices = conv_plans.batch_slices(call)
        if len(slices) == 1:
            found = _gradients_at_once(call, grad, shared)
        else:
            found = _gradients_in_slices(call, grad, shared, slices)
        if "bias" in wanted:
            found["bias"] = grad.sum(other_than_channels(grad), dtype=torch.float32)
        return found


@functools.cache
def _no_partial_sums(device: torch.device) -> Tensor:
    """A placeholder of the right dtype, so that a call runs one kernel whether it is cut or not."""
    return torch.empty(1, dtype=torch.float32, device=device)


def _operands(call: ConvCall) -> _Operands:
    return _Operands(
        image=images_channels_last(call.input),
        offset=call.offset.contiguous(),
        mask=contiguous_if_given(call.mask),
    )


def _gradients_at_once(call: ConvCall, grad: Tensor, shared: _Backward) -> Gradients:
    found = _gradients(call, grad, shared)
    if "input" in found:
        planes = call.input.new_empty(call.input.shape)
        copy_to_planes(planes, found["input"])
        found["input"] = planes
    return found


def _gradients_in_slices(
    call: ConvCall, grad: Tensor, shared: _Backward, slices: list[slice]
) -> Gradients:
    """The weight's gradient is summed over the slices of the batch. The others are joined."""
    found = new_gradients(call, [name for name in _SAMPLED if name in shared.wanted])
    for images in slices:
        results = _gradients(_images_of(call, images), grad[images], shared)
        for name, result in results.items():
            if name == "input":
                copy_to_planes(found[name][images], result)
            elif name != "weight":
                found[name][images].copy_(result)
            elif "weight" in found:
                found["weight"] = result.add_(found["weight"])
            else:
                found["weight"] = result
    return found


def _images_of(call: ConvCall, images: slice) -> ConvCall:
    mask = None if call.mask is None else call.mask[images]
    return call._replace(input=call.input[images], offset=call.offset[images], mask=mask)


def _gradients(call: ConvCall, grad: Tensor, shared: _Backward) -> Gradients:
    """All that are wanted, except the bias's. The input's is channels-last."""
    grad = images_channels_last(grad)
    operands = _operands(call)
    found = {}
    if "weight" in shared.wanted:
        found["weight"] = _weight_gradient(call, grad, operands, shared)
    if any(name in shared.wanted for name in _SAMPLED):
        found.update(_sampled_gradients(call, grad, operands, shared))
    return found


def _weight_gradient(
    call: ConvCall, grad: Tensor, operands: _Operands, shared: _Backward
) -> Tensor:
    plan = conv_plans.weight_plan(call, shared.arithmetic, shared.summation)
    total = shared.weight.new_zeros(plan.gradient_shape, dtype=torch.float32)
    launch.start(plan.launch, grad, *operands, total)
    if shared.summation.repeatable:
        total = total.sum(dim=0)
    return channels_first(total)


def _sampled_gradients(
    call: ConvCall, grad: Tensor, operands: _Operands, shared: _Backward
) -> Gradients:
    planned = conv_plans.backward_launch(call, shared.arithmetic, shared.summation)
    flags = _SAMPLED.flags(shared.wanted)
    # With no mask, the offset lends its dtype to the placeholder for the mask's gradient.
    like_mask = operands.offset if operands.mask is None else operands.mask
    like = Sampled(operands.image, operands.offset, like_mask)
    sums = Sums(like, flags, planned.tiling, shared.units)
    launch.start(planned, grad, *operands, shared.weight, tuple(sums.buffers), tuple(flags))
    results = zip(_SAMPLED, sums.results())
    return {name: result for name, result in results if name in shared.wanted}


BACKEND = TritonConv()
