"""torchvision's operator: its arguments, and its own kernels, even behind the patch."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deform_compat.core.private import new_zeros
from deform_compat.core.torch_dispatcher import call_kernel, dispatch_key, has_registered_kernel
from deform_compat.operators.conv.call import ConvCall, ConvOptions, ConvTensors
from deform_compat.process.failures import import_failure

# The two operators' names in ``torch.ops.torchvision``.
FORWARD = "deform_conv2d"
BACKWARD = "_deform_conv2d_backward"

# The forward's parameters, in the dispatcher's own notation.
SCHEMA = (
    "Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, "
    "SymInt stride_h, SymInt stride_w, SymInt pad_h, SymInt pad_w, "
    "SymInt dilation_h, SymInt dilation_w, SymInt groups, SymInt offset_groups, bool use_mask"
)

Slot = tuple[str, str]  # An operator's name and a dispatch key. It holds one kernel.

filled_by_patch: set[Slot] = set()  # These were empty until the patch filled them.
_filled_by_library: set[Slot] = set()  # These stay filled, as the C++ library is never unloaded.
unusable: str | None = None  # Why torchvision's kernels must not be called. The rescue sets it.


class Operands(NamedTuple):
    """The operator's tensors in its own order, or their gradients."""

    input: Tensor
    weight: Tensor
    offset: Tensor
    mask: Tensor
    bias: Tensor

    def in_call_order(self) -> ConvTensors:
        return ConvTensors(self.input, self.offset, self.weight, self.bias, self.mask)


class Arguments(NamedTuple):
    """The forward's arguments, in order. The backward takes the output's gradient, then these."""

    input: Tensor
    weight: Tensor
    offset: Tensor
    mask: Tensor  # It is a dummy if use_mask is false.
    bias: Tensor  # It is zeros if the layer has none.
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
    def operands(self) -> Operands:
        return Operands(self.input, self.weight, self.offset, self.mask, self.bias)

    @property
    def tensors(self) -> ConvTensors:
        """The tensors as our function takes them, without the dummy."""
        mask = self.mask if self.use_mask else None
        return ConvTensors(self.input, self.offset, self.weight, self.bias, mask)

    def options(self, fast: bool) -> ConvOptions:
        stride = (self.stride_h, self.stride_w)
        padding = (self.pad_h, self.pad_w)
        dilation = (self.dilation_h, self.dilation_w)
        return ConvOptions(stride, padding, dilation, zero_edge=False, fast=fast)


def arguments_of(call: ConvCall) -> Arguments:
    """What torchvision's function would pass, with the same dummies."""
    input = call.input
    mask = new_zeros(input, (input.shape[0], 1)) if call.mask is None else call.mask
    bias = new_zeros(input, (call.weight.shape[0],)) if call.bias is None else call.bias
    stride_h, stride_w = call.window.stride
    pad_h, pad_w = call.window.padding
    dilation_h, dilation_w = call.window.dilation
    use_mask = call.mask is not None
    return Arguments(
        input,
        call.weight,
        call.offset,
        mask,
        bias,
        stride_h,
        stride_w,
        pad_h,
        pad_w,
        dilation_h,
        dilation_w,
        call.groups,
        call.offset_groups,
        use_mask,
    )


def output_like(*arguments: Any) -> Tensor:
    """The forward's kernel for meta tensors."""
    given = Arguments(*arguments)
    batch = given.input.shape[0]
    out_channels = given.weight.shape[0]
    return given.input.new_empty((batch, out_channels, *given.offset.shape[2:]))


def gradients_like(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """The backward's kernel for meta tensors."""
    return tuple(tensor.new_empty(tensor.shape) for tensor in Arguments(*arguments).operands)


@functools.cache
def import_error() -> str | None:
    """Loads torchvision, which registers the operators, and says why if that fails."""
    return import_failure("torchvision")


def has_kernel(operator: str, key: str) -> bool:
    """Whether the slot would have a kernel without the patch."""
    slot = (operator, key)
    if slot in _filled_by_library:
        return True
    if slot in filled_by_patch:
        return False
    is_filled = has_registered_kernel(f"torchvision::{operator}", key)
    # Asking torch is felt in a tiny call. But a plug-in may add or remove another device's kernel.
    if is_filled and key == "CPU":
        _filled_by_library.add(slot)
    return is_filled


def casts_under_autocast(device_type: str) -> bool:
    """Whether torchvision has a rule for autocast on that device."""
    import_error()  # This loads torchvision.
    return has_kernel(FORWARD, f"Autocast{dispatch_key(device_type)}")


@functools.cache
def overload(operator: str) -> Any:
    """torch's object for ``FORWARD`` or ``BACKWARD``."""
    return getattr(torch.ops.torchvision, operator).default


def run(operator: str, key: str, *arguments: Any) -> Any:
    """Goes straight to the kernel under one dispatch key."""
    return call_kernel(overload(operator), key, arguments)
