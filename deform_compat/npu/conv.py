"""The npu back end: torch_npu's ``npu_deformable_conv2d`` and its backward.

In this file, ``sent`` is a call as ``for_kernel`` has prepared it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from deform_compat.core.device import device_of
from deform_compat.npu.base import AscendConv, for_kernel, over_limit
from deform_compat.npu.probe_layer import ProbeLayer, shrink
from deform_compat.operators.backend import KeepingBackend, Kept
from deform_compat.operators.base import Gradients, Wanted
from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.conv.nonfinite import mark_nan_samples

_OPERATORS = ("npu_deformable_conv2d", "npu_deformable_conv2dbk")
_MOST_TAPS = 2048
_MOST_WEIGHTS_PER_OUTPUT = 65535
_LARGEST_IN_WINDOW = {"kernel": 63, "stride": 63, "padding": 255, "dilation": 255}


class _Attributes(NamedTuple):
    """The arguments that follow the tensors in both of torch_npu's operators."""

    kernel_size: list[int]
    stride: list[int]  # For each axis of NCHW.
    padding: list[int]  # Top, bottom, left and right.
    dilation: list[int]  # For each axis of NCHW.
    groups: int
    deformable_groups: int
    modulated: bool


class _Forward(NamedTuple):
    output: Tensor
    samples: Tensor  # They are already masked. The backward needs them.


class NpuConv(AscendConv, KeepingBackend[ConvCall]):
    name = "npu"

    def limits_exceeded(self, call: ConvCall) -> list[str]:
        if not all(hasattr(torch.ops.npu, name) for name in _OPERATORS):
            return ["torch_npu is not loaded, or lacks npu_deformable_conv2d and its backward"]
        reasons = [
            f"it takes a {name} of at most {_LARGEST_IN_WINDOW[name]}, got {pair}"
            for name, pair in call.window._asdict().items()
            if max(pair) > _LARGEST_IN_WINDOW[name]
        ]
        if call.input.dtype == torch.float64:
            reasons.append("it has no float64 kernel")
        reasons += over_limit("kernel taps", call.taps, _MOST_TAPS)
        weights_per_output = call.taps * call.weight.shape[1]
        reasons += over_limit("weights per output", weights_per_output, _MOST_WEIGHTS_PER_OUTPUT)
        if _kernel_overhangs(call):
            reasons.append("the kernel is larger than the padded input")
        # Earlier chips compile this operator as it runs.
        if device_of(call.input).is_capturing_launches() and not _is_ascend_950(call.input.device):
            reasons.append("before Ascend 950, an NPU graph cannot capture it")
        return reasons

    def probe_layer(self, call: ConvCall) -> ProbeLayer:
        return shrink(call)

    def forward_keeping(self, call: ConvCall) -> tuple[Tensor, Kept]:
        sent = for_kernel(call)
        forward = _convolve(sent, _packed_offset(sent))
        output = mark_nan_samples(forward.output, call).to(call.input.dtype)
        return output, (forward.samples,)

    def backward_with(self, kept: Kept, call: ConvCall, grad: Tensor, wanted: Wanted) -> Gradients:
        sent = for_kernel(call)
        packed = _packed_offset(sent)
        if kept:
            (samples,) = kept
        else:
            samples = _convolve(sent, packed).samples
        grad_input, grad_weight, grad_packed, grad_bias = torch.ops.npu.npu_deformable_conv2dbk(
            sent.input, grad.float(), samples, sent.weight, packed, *_attributes(sent)
        )
        grad_x, grad_y, grad_mask = grad_packed.chunk(3, dim=1)
        found = {"input": grad_input, "weight": grad_weight, "bias": grad_bias, "mask": grad_mask}
        if "offset" in wanted:
            found["offset"] = torch.stack([grad_y, grad_x], dim=2).flatten(1, 2)
        return found


def _is_ascend_950(device: torch.device) -> bool:
    """This goes by the chip's name. Ascend 950 was first called 910_95."""
    name = torch.npu.get_device_name(device)  # type: ignore[attr-defined]
    return "950" in name or "910_95" in name


def _kernel_overhangs(call: ConvCall) -> bool:
    """torchvision's truncating division gives such a call an output, but a chip need not agree."""
    window = call.window
    return any(
        span >= length + 2 * padding
        for span, length, padding in zip(window.spans(), call.image_size, window.padding)
    )


def _convolve(sent: ConvCall, packed_offset: Tensor) -> _Forward:
    output, samples = torch.ops.npu.npu_deformable_conv2d(
        sent.input, sent.weight, packed_offset, sent.bias, *_attributes(sent)
    )
    return _Forward(output, samples)


def _packed_offset(sent: ConvCall) -> Tensor:
    """Huawei's offset has all the x offsets, then all the y offsets, and then the masks."""
    assert sent.mask is not None
    offset_x = sent.offset[:, 1::2]
    offset_y = sent.offset[:, 0::2]
    return torch.cat([offset_x, offset_y, sent.mask], dim=1)


def _attributes(call: ConvCall) -> _Attributes:
    window = call.window
    padding_y, padding_x = window.padding
    return _Attributes(
        kernel_size=list(window.kernel),
        stride=[1, 1, *window.stride],
        padding=[padding_y, padding_y, padding_x, padding_x],
        dilation=[1, 1, *window.dilation],
        groups=call.groups,
        deformable_groups=call.offset_groups,
        modulated=True,  # The kernel has no other mode.
    )


BACKEND = NpuConv()
