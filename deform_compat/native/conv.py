"""The native back end."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from deform_compat.core.dtypes import HALF_DTYPES
from deform_compat.core.torch_dispatcher import dispatch_key
from deform_compat.core.torch_state import autocast_off, device_type
from deform_compat.operators.backend import Backend
from deform_compat.operators.base import Tensors
from deform_compat.operators.conv import stock
from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.conv.nonfinite import SAFE_OFFSET, reach, with_bounded_offsets
from deform_compat.operators.conv.plain import on_lower_edge
from deform_compat.operators.conv.samples import random_conv

_IMAGES_AT_ONCE = 32  # torchvision takes the batch's largest divisor up to this
_ATOMIC_ROUNDING = 3e-2  # off a CPU, stock adds float16 gradients in no fixed order


class NativeConv(Backend[ConvCall]):
    name = "native"

    def reasons(self, call: ConvCall) -> list[str]:
        if stock.unusable:
            return [stock.unusable]
        if error := stock.import_error():
            return [f"torchvision does not import ({error})"]
        device = device_type(call.input)
        reasons = _dtype_reasons(call)
        if not _has_kernel(stock.FORWARD, device):
            reasons.append(f"this torchvision has no kernel for {device}")
        elif call.training and not _has_kernel(stock.BACKWARD, device):
            reasons.append(f"this torchvision has no backward kernel for {device}")
        if device == "cpu":
            if _overflows_32_bits(call):
                reasons.append("the call is too large for torchvision's 32-bit indices")
        elif call.training and _must_be_deterministic(call):
            reasons.append("torchvision's backward is not deterministic")
        return reasons

    def forward(self, call: ConvCall) -> Tensor:
        return _forward(_made_safe(call))

    def backward(self, call: ConvCall, grad: Tensor, wanted: Sequence[bool]) -> Tensors:
        return _backward(_made_safe(call), grad)

    def batched_backward(self, call: ConvCall, grad: Tensor) -> Tensors | None:
        """torch loops over the operator, as it does for stock."""
        backward, arguments = stock.overload(stock.BACKWARD), stock.arguments_of(_made_safe(call))
        return None if call.zero_edge else stock.in_call_order(backward(grad, *arguments))

    def caveat(self, call: ConvCall) -> str | None:
        if call.input.dtype != torch.float16:
            return None
        return (
            "native float16 is compared with stock only. torchvision's float16 loses accuracy as "
            "images grow. Use fast=True to avoid it."
        )

    def owed(self, call: ConvCall, grad: Tensor | None) -> list[tuple[Tensor | None, float]]:
        """The offsets must be finite: torchvision's kernels get them as they are."""
        gradients = () if grad is None else _backward(call, grad)
        allowed = 0.0 if call.input.is_cpu else _ATOMIC_ROUNDING
        present = [None if t is None else g for g, t in zip(gradients, call.tensors)]
        return [(_forward(call), 0.0), *((gradient, allowed) for gradient in present)]


BACKEND = NativeConv()


def _forward(call: ConvCall) -> Tensor:
    key = dispatch_key(device_type(call.input))
    if call.bias is None and key == "CPU":
        call = call.with_tensors(
            (*call[:3], _zeros(call.weight.size(0), call.input.dtype), call.mask)
        )
    output: Tensor = stock.run(stock.FORWARD, key, *stock.arguments_of(call))
    return output


@functools.lru_cache(maxsize=64)  # making one is felt in a tiny call
def _zeros(length: int, dtype: torch.dtype) -> Tensor:
    return torch.zeros(length, dtype=dtype, device="cpu")


def _backward(call: ConvCall, grad: Tensor) -> Tensors:
    key = dispatch_key(device_type(call.input))
    input, weight, offset, mask, bias = stock.run(
        stock.BACKWARD, key, grad, *stock.arguments_of(call)
    )
    if call.zero_edge:
        offset = offset.masked_fill(on_lower_edge(call), 0)
    return input, offset, weight, bias, mask


def _dtype_reasons(call: ConvCall) -> list[str]:
    dtype = call.input.dtype
    if dtype not in HALF_DTYPES:
        return []
    if dtype == torch.bfloat16:
        return ["torchvision has no bfloat16 kernel"]
    if call.offset.dtype != dtype or (call.mask is not None and call.mask.dtype != dtype):
        return ["torchvision needs offset and mask in the input's dtype"]
    reasons = ["torchvision's float16 coordinates are inaccurate"] if call.fast else []
    if call.input.is_cpu and not cpu_multiplies_float16():
        reasons.append("this torch has no float16 matrix product on a CPU")
    return reasons


@functools.cache
def cpu_multiplies_float16() -> bool:
    one = torch.ones(1, 1, dtype=torch.float16, device="cpu")
    with suppress(RuntimeError), autocast_off():
        one.addmm(one, one)
        return True
    return False


def _has_kernel(operator: str, device_type: str) -> bool:
    if device_type == "xpu":
        _wake_xpu_kernels()
    return stock.has_kernel(operator, dispatch_key(device_type))


@functools.cache
def _wake_xpu_kernels() -> None:
    """torch's XPU build registers its kernels for these operators on their first call."""
    with suppress(RuntimeError), torch.no_grad():
        call = random_conv(batch=1, device="xpu")
        arguments = stock.arguments_of(call)
        stock.run(stock.BACKWARD, "XPU", stock.run(stock.FORWARD, "XPU", *arguments), *arguments)


def _must_be_deterministic(call: ConvCall) -> bool:
    if not torch.are_deterministic_algorithms_enabled():
        return False
    # With warn_only, torchvision computes the call, so the default mode owes its bits.
    return call.fast or not torch.is_deterministic_algorithms_warn_only_enabled()


def _overflows_32_bits(call: ConvCall) -> bool:
    if call.input.numel() + call.offset.numel() * call.input.size(1) < 2**31:
        return False
    batch, channels, height, width = call.input.shape
    _, offset_channels, rows, columns = call.offset.shape
    per_image = max(
        max(channels * call.taps, offset_channels) * rows * columns, channels * height * width
    )
    at_once = max(count for count in range(1, _IMAGES_AT_ONCE + 1) if batch % count == 0)
    return per_image * at_once >= 2**31


def _made_safe(call: ConvCall) -> ConvCall:
    """torchvision turns a NaN offset into an address. Only on a CPU is it free to look first."""
    if call.offset.is_cpu:
        half = call.offset.dtype == torch.float16  # for which old versions have no aminmax
        low, high = torch.aminmax(call.offset.float() if half else call.offset)
        if low.item() >= -SAFE_OFFSET and high.item() <= SAFE_OFFSET:
            return call
    return with_bounded_offsets(call, reach(call))
