"""torchvision's operator: its arguments, and its own kernels, even behind the patch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deform_compat.core.torch_dispatcher import call_kernel, dispatch_key, has_registered_kernel
from deform_compat.operators.conv.call import ConvCall, ConvOptions, ConvTensors
from deform_compat.process.import_hook import import_failure

FORWARD, BACKWARD = "deform_conv2d", "_deform_conv2d_backward"

# The (operator, dispatch key) slots that were empty until the patch filled them.
filled_by_patch: set[tuple[str, str]] = set()
# Slots that torchvision's library filled, which is never unloaded.
_built_in: set[tuple[str, str]] = set()
# Set by the rescue: why torchvision's compiled kernels must not be called.
unusable: str | None = None


class Operands(NamedTuple):
    """The operator's tensors in its own order, or their gradients."""

    input: Any
    weight: Any
    offset: Any
    mask: Any
    bias: Any

    def in_call_order(self) -> ConvTensors:
        return ConvTensors(self.input, self.offset, self.weight, self.bias, self.mask)


class Arguments(NamedTuple):
    """The operator's, in its own order. Its backward takes the output's gradient, then these."""

    input: Any
    weight: Any
    offset: Any
    mask: Any  # a dummy without use_mask
    bias: Any
    stride_h: int
    stride_w: int
    pad_h: int
    pad_w: int
    dilation_h: int
    dilation_w: int
    groups: int
    offset_groups: int
    use_mask: bool

    @property
    def tensors(self) -> ConvTensors:
        mask = self.mask if self.use_mask else None
        return ConvTensors(self.input, self.offset, self.weight, self.bias, mask)

    def options(self, fast: bool) -> ConvOptions:
        return ConvOptions(
            stride=(self.stride_h, self.stride_w),
            padding=(self.pad_h, self.pad_w),
            dilation=(self.dilation_h, self.dilation_w),
            zero_edge=False,
            fast=fast,
        )


_TYPES = ["Tensor"] * 5 + ["SymInt"] * 8 + ["bool"]
SCHEMA = ", ".join(f"{kind} {name}" for kind, name in zip(_TYPES, Arguments._fields))


def arguments_of(call: ConvCall) -> tuple[Any, ...]:
    input, weight, window = call.input, call.weight, call.window
    mask = input.new_zeros((input.shape[0], 1)) if call.mask is None else call.mask
    bias = input.new_zeros((weight.shape[0],)) if call.bias is None else call.bias
    numbers = (*window.stride, *window.padding, *window.dilation, call.groups, call.offset_groups)
    return (input, weight, call.offset, mask, bias, *numbers, call.mask is not None)


def operands_of(arguments: Sequence[Any]) -> Operands:
    return Operands(*arguments[: len(Operands._fields)])


def output_like(input: Tensor, weight: Tensor, offset: Tensor, *_: Any) -> Tensor:
    return input.new_empty((input.shape[0], weight.shape[0], *offset.shape[2:]))


def gradients_like(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in operands_of(arguments))


@functools.cache
def import_error() -> str | None:
    """Loads torchvision, which registers the operators, and says why if that fails."""
    return import_failure("torchvision")


def has_kernel(operator: str, key: str) -> bool:
    if (operator, key) in _built_in:
        return True
    if (operator, key) in filled_by_patch:
        return False
    found = has_registered_kernel(f"torchvision::{operator}", key)
    if found and key == "CPU":
        _built_in.add((operator, key))
    return found


def casts_under_autocast(device_type: str) -> bool:
    import_error()
    return has_kernel(FORWARD, f"Autocast{dispatch_key(device_type)}")


@functools.cache
def overload(operator: str) -> Any:
    return getattr(torch.ops.torchvision, operator).default


def run(operator: str, key: str, *arguments: Any) -> Any:
    """Goes straight to the kernel under one dispatch key."""
    return call_kernel(overload(operator), key, arguments)
