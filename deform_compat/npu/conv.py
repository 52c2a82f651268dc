"""The npu back end: torch_npu's ``npu_deformable_conv2d`` and its backward."""

from typing import Any

import torch
from torch import Tensor

from deform_compat.core.device import device_of
from deform_compat.npu.base import AscendConv, for_kernel
from deform_compat.npu.probe_layer import ProbeLayer, shrink
from deform_compat.operators.backend import KeepingBackend, Kept
from deform_compat.operators.base import Gradients, Wanted
from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.conv.nonfinite import mark_nan_samples

_OPERATORS = ("npu_deformable_conv2d", "npu_deformable_conv2dbk")
_MOST_TAPS, _MOST_WEIGHTS = 2048, 65535
_LARGEST = {"kernel": 63, "stride": 63, "padding": 255, "dilation": 255}


class NpuConv(AscendConv, KeepingBackend[ConvCall]):
    name = "npu"

    def limits_exceeded(self, call: ConvCall) -> list[str]:
        if not all(hasattr(torch.ops.npu, name) for name in _OPERATORS):
            return ["torch_npu is not loaded, or lacks npu_deformable_conv2d and its backward"]
        reasons = [
            f"it takes a {name} of at most {_LARGEST[name]}, got {pair}"
            for name, pair in zip(call.window._fields, call.window)
            if max(pair) > _LARGEST[name]
        ]
        if call.input.dtype == torch.float64:
            reasons.append("it has no float64 kernel")
        if call.taps > _MOST_TAPS:
            reasons.append(f"it takes at most {_MOST_TAPS} kernel taps, got {call.taps}")
        if (weights := call.taps * call.weight.shape[1]) > _MOST_WEIGHTS:
            reasons.append(f"it takes at most {_MOST_WEIGHTS} weights per output, got {weights}")
        if _kernel_overhangs(call):
            reasons.append("the kernel is larger than the padded input")
        if device_of(call.input).is_capturing() and not _is_950(call.input.device):
            reasons.append("before Ascend 950, an NPU graph cannot capture it")
        return reasons

    def probe_layer(self, call: ConvCall) -> ProbeLayer:
        return shrink(call)

    def forward_keeping(self, call: ConvCall) -> tuple[Tensor, Kept]:
        sent = for_kernel(call)
        output, samples = _convolve(sent, _packed_offset(sent))
        return mark_nan_samples(output, call).to(call.input.dtype), (samples,)

    def backward_with(self, kept: Kept, call: ConvCall, grad: Tensor, wanted: Wanted) -> Gradients:
        sent = for_kernel(call)
        packed = _packed_offset(sent)
        *_, samples = kept or _convolve(sent, packed)
        grad_input, grad_weight, grad_packed, grad_bias = torch.ops.npu.npu_deformable_conv2dbk(
            sent.input, grad.float(), samples, sent.weight, packed, *_attributes(sent)
        )
        grad_x, grad_y, grad_mask = grad_packed.chunk(3, dim=1)
        found = {"input": grad_input, "weight": grad_weight, "bias": grad_bias, "mask": grad_mask}
        if "offset" in wanted:
            found["offset"] = torch.stack([grad_y, grad_x], dim=2).flatten(1, 2)
        return found


def _is_950(device: torch.device) -> bool:
    """Its first name was 910_95. Earlier chips compile this operator as it runs."""
    name = torch.npu.get_device_name(device)  # type: ignore[attr-defined]
    return "950" in name or "910_95" in name


def _kernel_overhangs(call: ConvCall) -> bool:
    """torchvision's truncating division gives such a call an output; a chip need not agree."""
    return any(
        dilation * (kernel - 1) >= length + 2 * padding
        for length, kernel, _, padding, dilation in zip(call.image_size, *call.window)
    )


def _convolve(sent: ConvCall, packed: Tensor) -> tuple[Tensor, Tensor]:
    """The output, and the masked samples that the backward needs."""
    tensors = sent.input, sent.weight, packed, sent.bias
    output, samples = torch.ops.npu.npu_deformable_conv2d(*tensors, *_attributes(sent))
    return output, samples


def _packed_offset(sent: ConvCall) -> Tensor:
    """All the x offsets, then all the y offsets, then the masks."""
    assert sent.mask is not None
    return torch.cat([sent.offset[:, 1::2], sent.offset[:, 0::2], sent.mask], dim=1)


def _attributes(call: ConvCall) -> tuple[Any, ...]:
    """Stride and dilation are per NCHW axis, but padding is top, bottom, left and right."""
    kernel, stride, (rows, columns), dilation = call.window
    window = (list(kernel), [1, 1, *stride], [rows, rows, columns, columns], [1, 1, *dilation])
    modulated = True  # the kernel has no other mode
    return (*window, call.groups, call.offset_groups, modulated)


BACKEND = NpuConv()
