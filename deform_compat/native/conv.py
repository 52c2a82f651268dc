"""The native back end: torchvision's own kernels, with the least that makes them safe.

Those kernels turn a coordinate into an address, so a NaN or huge offset can crash them. On a CPU we
look at the offsets, and usually find nothing to do. On another device, looking would make us wait
for it, so bad offsets are replaced whether or not there are any.
"""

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
        """Without ``exact``, it gives torchvision's values even where those are inaccurate."""
        self._exact = exact

    def reasons(self, call: ConvCall) -> list[str]:
        if torchvision_op.unusable:
            return [torchvision_op.unusable]
        import_error = torchvision_op.import_error()
        if import_error is not None:
            return [f"torchvision does not import ({import_error})"]
        device = device_of(call.input)
        if call.input.is_cpu:
            reasons = self._dtype_reasons(call)
        else:  # There, a dtype is no reason: see _needs_float32.
            reasons = device.torchvision_faults(call.input.device)
        if not _has_kernel(FORWARD, device):
            reasons.append(f"this torchvision has no kernel for {device.type}")
        elif call.training and not _has_kernel(BACKWARD, device):
            reasons.append(f"this torchvision has no backward kernel for {device.type}")
        if overflows(call):
            reasons.append("the call is too large for torchvision's 32-bit indices")
        if self._exact:
            reasons += too_long_for_float32(call)
        if call.training and not call.input.is_cpu and self._must_be_deterministic(call):
            reasons.append("torchvision's backward is not deterministic")
        return reasons

    def when_forced(self, call: ConvCall) -> NativeConv:
        """Whoever forces it gets torchvision's own values, except for float16 with ``fast``."""
        if call.input.dtype == torch.float16:
            return self if call.fast else _INEXACT
        return _INEXACT if too_long_for_float32(call) else self

    def is_likely_slower(self, call: ConvCall) -> bool:
        return self._needs_float32(call)

    def rounding(self, call: ConvCall) -> Rounding:
        return Rounding(products=device_of(call.input).reduces_matmul(), positions=True)

    def forward(self, call: ConvCall) -> Tensor:
        if self._needs_float32(call):
            return widened.forward(call, self.forward)
        if call.input.is_cpu and _offsets_are_safe(call):
            return _forward(call)
        if survives_nan(call):
            return _forward(_at_storage_start(call))
        return _forward_without_nan(call, nonfinite.finite(call))

    def forward_keeping(self, call: ConvCall) -> tuple[Tensor, Kept]:
        """If the forward has to mend the offsets, it makes them fit for the backward too."""
        if call.input.is_cpu or self._needs_float32(call):
            return self.forward(call), ()
        if survives_nan(call):
            return _forward(_at_storage_start(call)), ()
        safe_offset = nonfinite.finite_and_bounded(call)
        return _forward_without_nan(call, safe_offset), (safe_offset,)

    def backward_with(self, kept: Kept, call: ConvCall, grad: Tensor, wanted: Wanted) -> Gradients:
        if self._needs_float32(call):
            return widened.backward(call, grad, wanted, self.backward)
        if kept:
            (safe_offset,) = kept
            return _backward(_with_offset(call, safe_offset), grad)
        return _backward(_safe_for_backward(call), grad)

    def batched_backward(self, call: ConvCall, grad: Tensor) -> Gradients | None:
        """It leaves torch to loop over torchvision's operator, as torch does unpatched."""
        if call.zero_edge or self._needs_float32(call):
            return None
        return interop.call_backward(_safe_for_backward(call), grad)

    def _needs_float32(self, call: ConvCall) -> bool:
        """Off a CPU, half types that torchvision refuses or spoils take its float32 kernel."""
        return not call.input.is_cpu and bool(self._dtype_reasons(call))

    def _dtype_reasons(self, call: ConvCall) -> list[str]:
        """Why torchvision's kernel should not get the call in the dtypes that it has."""
        dtype = call.input.dtype
        if dtype not in HALF_DTYPES:
            return []
        if dtype == torch.bfloat16:
            return ["torchvision has no bfloat16 kernel"]
        if call.offset.dtype != dtype or (call.mask is not None and call.mask.dtype != dtype):
            return ["torchvision needs offset and mask in the input's dtype"]
        if self._exact:
            return ["torchvision's float16 coordinates are inaccurate"]
        return []

    def _must_be_deterministic(self, call: ConvCall) -> bool:
        if not torch.are_deterministic_algorithms_enabled():
            return False
        if call.fast or self._needs_float32(call):
            return True
        # With warn_only, unpatched torchvision computes this call, so a bare patch owes its bits.
        return not torch.is_deterministic_algorithms_warn_only_enabled()


BACKEND = NativeConv(exact=True)
_INEXACT = NativeConv(exact=False)


def _forward_without_nan(call: ConvCall, finite_offset: Tensor) -> Tensor:
    """The forward tests a coordinate before it makes an address of it. Only NaN slips through."""
    output = _forward(_with_offset(call, finite_offset))
    return nonfinite.mark_nan_samples(output, call)


def _safe_for_backward(call: ConvCall) -> ConvCall:
    """The backward makes an address of any coordinate, and a huge one overflows past its test."""
    if call.input.is_cpu and _offsets_are_safe(call):
        return call
    if survives_nan(call):
        return _with_offset(call, nonfinite.bounded(call))
    return _with_offset(call, nonfinite.finite_and_bounded(call))


def _offsets_are_safe(call: ConvCall) -> bool:
    """It reads the offsets' range. A NaN fails both comparisons."""
    offset = call.offset
    if offset.dtype == torch.float16:
        offset = offset.float()  # Old releases of torch have no aminmax for float16.
    lowest, highest = torch.aminmax(offset)
    return lowest.item() >= -nonfinite.SAFE_OFFSET and highest.item() <= nonfinite.SAFE_OFFSET


def _with_offset(call: ConvCall, offset: Tensor) -> ConvCall:
    return _at_storage_start(call._replace(offset=offset))


def _at_storage_start(call: ConvCall) -> ConvCall:
    """Some kernels read a tensor from the start of its storage, even if it begins further in."""
    if not kernel_for(call).ignores_storage_offset:
        return call

    def moved(tensor: Tensor) -> Tensor:
        # The kernel itself copies a tensor that is not contiguous.
        is_misread = tensor.storage_offset() != 0 and tensor.is_contiguous()
        return tensor.clone() if is_misread else tensor

    return call._replace(
        input=moved(call.input),
        offset=moved(call.offset),
        mask=None if call.mask is None else moved(call.mask),
    )


def _forward(call: ConvCall) -> Tensor:
    if call.bias is None and call.input.is_cpu:
        zeros = _zero_bias(call.weight.size(0), call.input.dtype)
        call = call._replace(bias=zeros)
    key = dispatch_key(device_of(call.input).type)
    output: Tensor = torchvision_op.run(FORWARD, key, *arguments_of(call))
    return output


@functools.lru_cache(maxsize=64)  # Making a new one each time is felt in a tiny call.
def _zero_bias(length: int, dtype: torch.dtype) -> Tensor:
    return torch.zeros(length, dtype=dtype, device="cpu")


def _backward(call: ConvCall, grad: Tensor) -> Gradients:
    key = dispatch_key(device_of(call.input).type)
    found = torchvision_op.run(BACKWARD, key, grad, *arguments_of(call))
    gradients: Gradients = Operands(*found)._asdict()
    if call.zero_edge:
        gradients["offset"] = gradients["offset"].masked_fill(on_lower_edge(call), 0)
    return gradients


def _has_kernel(operator: str, device: Device) -> bool:
    if device.torchvision.registers_on_first_call:
        _make_first_call(device.type)
    return torchvision_op.has_kernel(operator, dispatch_key(device.type))


@functools.cache
def _make_first_call(device_type: str) -> None:
    """Makes a device register its kernels. If it has none, the call fails and nothing changes."""
    with suppress(RuntimeError), torch.no_grad():
        call = random_conv(batch=1, device=device_type)
        _backward(call, _forward(call))
