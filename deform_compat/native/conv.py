"""The native back end: torchvision's own kernels, with the least that makes them safe."""

from __future__ import annotations

import functools
from contextlib import suppress

import torch
from torch import Tensor

from deform_compat.core.device import Device, device_of
from deform_compat.core.dtypes import HALF_DTYPES
from deform_compat.core.torch_dispatcher import dispatch_key
from deform_compat.native import interop, torchvision_op, widened
from deform_compat.native.kernels import kernel_for, overflows, survives_nan
from deform_compat.native.torchvision_op import BACKWARD, FORWARD, Operands, arguments_of
from deform_compat.operators.backend import KeepingBackend, Kept, Rounding
from deform_compat.operators.base import Gradients, Wanted
from deform_compat.operators.conv import nonfinite
from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.conv.decomposition import on_lower_edge
from deform_compat.operators.conv.samples import random_conv
from deform_compat.operators.window import too_long_for_float32


class NativeConv(KeepingBackend[ConvCall]):
    name = "native"

    def __init__(self, exact: bool) -> None:
        self._exact = exact  # False returns torchvision's values even where they are inaccurate

    def reasons(self, call: ConvCall) -> list[str]:
        if torchvision_op.unusable:
            return [torchvision_op.unusable]
        if error := torchvision_op.import_error():
            return [f"torchvision does not import ({error})"]
        device, is_cpu = device_of(call.input), call.input.is_cpu
        where = call.input.device
        reasons = self._dtype_reasons(call) if is_cpu else device.torchvision_faults(where)
        if not _has_kernel(FORWARD, device):
            reasons.append(f"this torchvision has no kernel for {device.type}")
        elif call.training and not _has_kernel(BACKWARD, device):
            reasons.append(f"this torchvision has no backward kernel for {device.type}")
        if overflows(call):
            reasons.append("the call is too large for torchvision's 32-bit indices")
        if self._exact:
            reasons += too_long_for_float32(call)
        if call.training and not is_cpu and self._must_be_deterministic(call):
            reasons.append("torchvision's backward is not deterministic")
        return reasons

    def when_forced(self, call: ConvCall) -> NativeConv:
        if call.input.dtype == torch.float16:
            return self if call.fast else _INEXACT
        return _INEXACT if too_long_for_float32(call) else self

    def yields(self, call: ConvCall) -> bool:
        return self._needs_float32(call)

    def rounding(self, call: ConvCall) -> Rounding:
        return Rounding(device_of(call.input).reduces_matmul(), positions=True)

    def forward(self, call: ConvCall) -> Tensor:
        if self._needs_float32(call):
            return widened.forward(call, self.forward)
        if call.input.is_cpu and _offsets_are_safe(call):
            return _forward(call)
        output, _ = _guarded_forward(call, keep=False)
        return output

    def forward_keeping(self, call: ConvCall) -> tuple[Tensor, Kept]:
        """Keeps the safe offsets, if it had to make them."""
        if call.input.is_cpu or self._needs_float32(call):
            return self.forward(call), ()
        return _guarded_forward(call, keep=True)

    def backward_with(self, kept: Kept, call: ConvCall, grad: Tensor, wanted: Wanted) -> Gradients:
        if self._needs_float32(call):
            return widened.backward(call, grad, wanted, self.backward)
        return _backward(_for_backward(call, *kept), grad)

    def batched_backward(self, call: ConvCall, grad: Tensor) -> Gradients | None:
        """torch loops over the operator, as it does unpatched."""
        if call.zero_edge or self._needs_float32(call):
            return None
        return interop.call_backward(_for_backward(call), grad)

    def _needs_float32(self, call: ConvCall) -> bool:
        """Off a CPU, half types that torchvision refuses or spoils take its float32 kernel."""
        return not call.input.is_cpu and bool(self._dtype_reasons(call))

    def _dtype_reasons(self, call: ConvCall) -> list[str]:
        dtype = call.input.dtype
        if dtype not in HALF_DTYPES:
            return []
        if dtype == torch.bfloat16:
            return ["torchvision has no bfloat16 kernel"]
        if call.offset.dtype != dtype or (call.mask is not None and call.mask.dtype != dtype):
            return ["torchvision needs offset and mask in the input's dtype"]
        return ["torchvision's float16 coordinates are inaccurate"] if self._exact else []

    def _must_be_deterministic(self, call: ConvCall) -> bool:
        if not torch.are_deterministic_algorithms_enabled():
            return False
        # With warn_only, torchvision computes the call, so the default mode owes its bits.
        owes_bits = not (call.fast or self._needs_float32(call))
        return not (owes_bits and torch.is_deterministic_algorithms_warn_only_enabled())


BACKEND, _INEXACT = NativeConv(exact=True), NativeConv(exact=False)


def _guarded_forward(call: ConvCall, keep: bool) -> tuple[Tensor, Kept]:
    """The forward tests a coordinate before it makes an address of it. Only NaN slips through."""
    if survives_nan(call):
        return _forward(_at_storage_start(call)), ()
    offset = nonfinite.finite_and_bounded(call) if keep else nonfinite.finite(call)
    output = _forward(_at_storage_start(call._replace(offset=offset)))
    return nonfinite.mark_nan_samples(output, call), (offset,)


def _for_backward(call: ConvCall, offset: Tensor | None = None) -> ConvCall:
    """The backward makes an address of any coordinate, and a huge one overflows past its test."""
    if offset is None:
        if call.input.is_cpu and _offsets_are_safe(call):
            return call
        offset = (nonfinite.bounded if survives_nan(call) else nonfinite.finite_and_bounded)(call)
    return _at_storage_start(call._replace(offset=offset))


def _offsets_are_safe(call: ConvCall) -> bool:
    """Only on a CPU is it free to look."""
    half = call.offset.dtype == torch.float16  # for which old versions have no aminmax
    low, high = torch.aminmax(call.offset.float() if half else call.offset)
    return bool(low.item() >= -nonfinite.SAFE_OFFSET and high.item() <= nonfinite.SAFE_OFFSET)


def _at_storage_start(call: ConvCall) -> ConvCall:
    """The kernel itself copies a tensor that is not contiguous."""
    if not kernel_for(call).ignores_storage_offset:
        return call
    input, offset, mask = (
        t.clone() if t is not None and t.storage_offset() and t.is_contiguous() else t
        for t in (call.input, call.offset, call.mask)
    )
    return call.with_tensors((input, offset, call.weight, call.bias, mask))


def _forward(call: ConvCall) -> Tensor:
    input, offset, weight, bias, mask = call.tensors
    if bias is None and call.input.is_cpu:
        zeros = _zeros(call.weight.size(0), call.input.dtype)
        call = call.with_tensors((input, offset, weight, zeros, mask))
    key = dispatch_key(device_of(call.input).type)
    output: Tensor = torchvision_op.run(FORWARD, key, *arguments_of(call))
    return output


@functools.lru_cache(maxsize=64)  # making one is felt in a tiny call
def _zeros(length: int, dtype: torch.dtype) -> Tensor:
    return torch.zeros(length, dtype=dtype, device="cpu")


def _backward(call: ConvCall, grad: Tensor) -> Gradients:
    key = dispatch_key(device_of(call.input).type)
    found = Operands(*torchvision_op.run(BACKWARD, key, grad, *arguments_of(call)))._asdict()
    if call.zero_edge:
        found["offset"] = found["offset"].masked_fill(on_lower_edge(call), 0)
    return found


def _has_kernel(operator: str, device: Device) -> bool:
    if device.torchvision.registers_on_first_call:
        _make_first_call(device.type)
    return torchvision_op.has_kernel(operator, dispatch_key(device.type))


@functools.cache
def _make_first_call(device_type: str) -> None:
    with suppress(RuntimeError), torch.no_grad():
        call = random_conv(batch=1, device=device_type)
        _backward(call, _forward(call))
