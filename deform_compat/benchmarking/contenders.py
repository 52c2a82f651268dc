"""What is timed for a layer. The first contender is the yardstick."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from deform_compat.benchmarking.layers import Layer
from deform_compat.benchmarking.timing import Task
from deform_compat.core.calls import AggregateCall, Call, ConvCall
from deform_compat.core.positions import aggregate_positions
from deform_compat.core.samples import random_aggregate, random_conv
from deform_compat.dispatch import table
from deform_compat.dispatch.autograd import forward_with_autograd
from deform_compat.dispatch.kernels import run_forward
from deform_compat.dispatch.routing import load_backend, reasons
from deform_compat.native import stock


class Contender(NamedTuple):
    function: Callable[..., Tensor]
    tensors: Sequence[Tensor | None]

    def task(self, backward: bool) -> Task:
        if not backward:
            return functools.partial(self.function, *self.tensors)
        leaves = [None if t is None else t.detach().requires_grad_() for t in self.tensors]
        wanted = [leaf for leaf in leaves if leaf is not None]
        grad = torch.ones_like(self.function(*self.tensors))

        def train() -> object:
            output = self.function(*leaves)
            return output, torch.autograd.grad(output, wanted, grad)

        return train


def make_call(operator: str, layer: Layer, dtype: torch.dtype, device: torch.device) -> Call:
    """Offsets are uniform within two pixels."""
    size, padding = (layer.height, layer.width), layer.kernel // 2
    if operator == "aggregate":
        return random_aggregate(
            batch=layer.batch,
            channels=layer.in_channels,
            size=size,
            kernel=layer.kernel,
            stride=layer.stride,
            padding=padding,
            groups=layer.groups,
            offset_scale=2.0,
            dtype=dtype,
            device=device,
        )
    options = {name: value for name, value in layer._asdict().items() if name not in _NOT_OPTIONS}
    return random_conv(size=size, padding=padding, dtype=dtype, device=device, **options)


_NOT_OPTIONS = ("name", "height", "width")


def contenders(call: Call, backward: bool) -> dict[str, Contender]:
    """Those that can run the call. "stock" stands for the native back end, without its checks."""
    call = call._replace(training=backward)
    if isinstance(call, ConvCall):
        found = {"conv2d": _ordinary_conv(call)}
        if not reasons("native", call):
            found["stock"] = _stock(call)
    else:
        found = {"grid_sample": _grid_sample(call)}
    for name in table.BACKENDS[call.operator]:
        if name != "native" and not reasons(name, call):
            found[name] = _backend(name, call)
    return found


def _ordinary_conv(call: ConvCall) -> Contender:
    _, stride, padding, dilation = call.window
    function = functools.partial(
        functional.conv2d, stride=stride, padding=padding, dilation=dilation, groups=call.groups
    )
    return Contender(function, (call.input, call.weight, call.bias))


def _stock(call: ConvCall) -> Contender:
    def function(*tensors: Tensor | None) -> Tensor:
        arguments = stock.operator_arguments(call.with_tensors(tensors))
        output: Tensor = torch.ops.torchvision.deform_conv2d(*arguments)
        return output

    return Contender(function, call.tensors)


def _backend(name: str, call: Call) -> Contender:
    backend = load_backend(call.operator, name)

    def function(input: Tensor, *others: Tensor | None) -> Tensor:
        filled = call.with_tensors((input, *others))
        if input.requires_grad:
            return forward_with_autograd(backend, filled, name)
        return run_forward(backend, filled, keep=False)[0]

    return Contender(function, call.tensors)


def _grid_sample(call: AggregateCall) -> Contender:
    """The usual stand-in for the DCNv3 kernel, with its layouts and grid prepared beforehand."""
    height, width = call.image_size
    y, x = aggregate_positions(call)
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], dim=-1)

    def by_group(values: Tensor) -> Tensor:
        """[N, rows, columns, groups, ...] to [N * groups, pixels, ...]."""
        return values.flatten(1, 2).transpose(1, 2).flatten(0, 1).to(call.input.dtype).contiguous()

    image = call.input.permute(0, 3, 1, 2).reshape(
        -1, call.input.shape[3] // call.groups, height, width
    )
    mask = by_group(call.mask.reshape(y.shape)).unsqueeze(1)

    def function(image: Tensor, grid: Tensor, mask: Tensor) -> Tensor:
        return (functional.grid_sample(image, grid, align_corners=False) * mask).sum(dim=-1)

    return Contender(function, (image.contiguous(), by_group(grid), mask))
