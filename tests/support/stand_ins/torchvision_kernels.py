"""Stand-ins for torchvision's accelerator kernels: its CPU kernels, with each device's faults.

Where a real kernel would read wild memory, these raise.
"""

import math

import torch

from deform_compat.native import torchvision_op
from tests.support.stand_ins import device


class TorchvisionKernels:
    """``like`` is "cuda", "mps" or "other"."""

    def __init__(self, like):
        self.like = like
        self.launches = []  # the operators' names
        self.given = None  # the latest arguments
        self.cost = {torchvision_op.FORWARD: 1, torchvision_op.BACKWARD: 1}  # on the device's clock
        self.before_launch = lambda operator: None

    def register(self, library, operators):
        kernels = {torchvision_op.FORWARD: self._forward, torchvision_op.BACKWARD: self._backward}
        for operator in operators or ([torchvision_op.FORWARD] if self.like == "mps" else kernels):
            library.impl(operator, kernels[operator], device.KEY)
        return self

    def _forward(self, *arguments):
        return device.device_view(
            torchvision_op.run(
                torchvision_op.FORWARD, "CPU", *self._read(torchvision_op.FORWARD, arguments)
            )
        )

    def _backward(self, grad, *arguments):
        given = self._read(torchvision_op.BACKWARD, arguments)
        return device.device_view(
            torchvision_op.run(torchvision_op.BACKWARD, "CPU", device.host_view(grad), *given)
        )

    def _read(self, operator, arguments):
        self.launches.append(operator)
        self.before_launch(operator)
        device.clock.advance(self.cost[operator])
        self.given = given = torchvision_op.Arguments(*arguments)
        if self.like == "mps":
            names = ("input", "offset", "mask")
            given = given._replace(**{k: _from_storage_start(getattr(given, k)) for k in names})
        given = torchvision_op.Arguments(*device.host_view(tuple(given)))
        if given.input.dtype == torch.bfloat16:
            raise RuntimeError("the stand-in kernel has no bfloat16")
        if operator == torchvision_op.BACKWARD and (given.offset.abs() >= 2**31).any():
            raise RuntimeError("the stand-in kernel made an address of a huge offset")
        nan = given.offset.isnan()
        if not nan.any():
            return given
        if self.like == "other" or given.input.dtype == torch.float64:
            raise RuntimeError("the stand-in kernel made an address of a NaN")
        return _with_nan_samples(given, nan)


def _from_storage_start(tensor):
    return tensor.contiguous().as_strided(tensor.shape, tensor.contiguous().stride(), 0)


def _with_nan_samples(given, nan):
    """A NaN sample counts only if its other coordinate is inside the image. None scatters."""
    offset = given.offset.masked_fill(nan, 1e6)
    pairs = given.offset.unflatten(1, (given.offset_groups, *given.weight.shape[2:], 2))
    spoilt = pairs.isnan().any(dim=4)
    options = given.options(fast=False)
    steps = zip(options.stride, options.padding, options.dilation)
    for axis, (stride, padding, dilation) in enumerate(steps):
        taps = torch.arange(pairs.shape[2 + axis]).view(-1, *[1] * (3 - axis))
        pixels = torch.arange(pairs.shape[5 + axis]).view(-1, *[1] * (1 - axis))
        position = pairs.select(4, axis) + taps * dilation + pixels * stride - padding
        spoilt &= ~((position <= -1) | (position >= given.input.shape[2 + axis]))
    mask = given.mask if given.use_mask else torch.ones_like(offset[:, ::2])
    mask = mask.masked_fill(spoilt.flatten(1, 3), math.nan)
    return given._replace(offset=offset, mask=mask, use_mask=True)
