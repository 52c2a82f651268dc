"""The mx_driving back end for ``deform_conv2d``."""

import math

import torch
from torch import Tensor

from deform_compat.core.dtypes import dtype_name
from deform_compat.npu import mx_driving
from deform_compat.npu.base import AscendConv, for_kernel
from deform_compat.npu.probe_layer import ProbeLayer
from deform_compat.operators.backend import by_autograd
from deform_compat.operators.base import Gradients, Wanted
from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.conv.decomposition import on_lower_edge
from deform_compat.operators.conv.nonfinite import mark_nan_samples, reach
from deform_compat.operators.window import Window

_FUNCTION = "modulated_deform_conv2d"
# It rejects other kernel sizes. At some channel counts it ignores any other value of the rest.
_WINDOW = Window(kernel=(3, 3), stride=(1, 1), padding=(1, 1), dilation=(1, 1))
_CHANNEL_STEP = 64
# Other layers have a kernel that reads the gradient as N, H, C, W, but is sent N, H, W, C.
_TRAINABLE_CHANNELS = (256, 512)
# Its source has these limits but does not check them.
_MOST_CHANNELS = 512  # the backward sums a sample's channels in 8 slots of 64
_GROUP_STEP = 8  # a weight group's channels are copied in blocks of 32 bytes
_WIDEST = 256  # a whole output row's coordinates are held in on-chip memory
_LONGEST = 2**15 - 1  # images and rows have 16-bit indices


class MxDrivingConv(AscendConv):
    name = "mx_driving"

    def limits_exceeded(self, call: ConvCall) -> list[str]:
        if reasons := mx_driving.missing(_FUNCTION):
            return reasons
        reasons = [
            f"it needs {name} {needed}, got {pair}"
            for name, pair, needed in zip(Window._fields, call.window, _WINDOW)
            if pair != needed
        ]
        if call.input.dtype != torch.float32:
            reasons.append(f"it needs float32, got {dtype_name(call.input.dtype)}")
        if call.offset_groups != 1:
            reasons.append(f"it needs one offset group, got {call.offset_groups}")
        if call.training and (call.groups != 1 or call.input.shape[1] not in _TRAINABLE_CHANNELS):
            reasons.append("its backward is right only for 256 or 512 channels in one group")
        return reasons + _size_reasons(call)

    def probe_layer(self, call: ConvCall) -> ProbeLayer:
        """With the call's own channels and groups, since they choose among its kernels."""
        outputs = math.lcm(_CHANNEL_STEP, call.groups)
        return ProbeLayer(call.input.shape[1], outputs, call.groups, 1, _WINDOW)

    def forward(self, call: ConvCall) -> Tensor:
        output = mark_nan_samples(_convolve(_for_fused_kernel(call)), call)
        # The kernel takes a bias, and drops it.
        return output if call.bias is None else output.add_(call.bias.reshape(-1, 1, 1))

    def backward(self, call: ConvCall, grad: Tensor, wanted: Wanted) -> Gradients:
        sent = _for_fused_kernel(call)
        found = by_autograd(_convolve, sent._replace(bias=None), grad)
        return found | ({"bias": grad.sum(dim=(0, 2, 3))} if "bias" in wanted else {})


def _size_reasons(call: ConvCall) -> list[str]:
    reasons = []
    batch, channels, height, width = call.input.shape
    outputs, per_group = call.weight.shape[:2]
    if channels % _CHANNEL_STEP or outputs % _CHANNEL_STEP:
        reasons.append(
            f"it needs channels in multiples of {_CHANNEL_STEP}, got {channels} to {outputs}"
        )
    elif per_group % _GROUP_STEP:
        reasons.append(f"it needs a multiple of {_GROUP_STEP} channels per group, got {per_group}")
    return reasons + mx_driving.too_many(
        ("input channels", channels, _MOST_CHANNELS),
        ("images", batch, _LONGEST),
        ("rows", height, _LONGEST),
        ("columns", width, _WIDEST),
    )


def _for_fused_kernel(call: ConvCall) -> ConvCall:
    """Moves samples at exactly -1 well outside the image.

    The kernel reads the border for them, which leaks a NaN there and gives them a slope that
    torch_npu's kernel does not. A model's gradients should not depend on what it imported.
    """
    sent = for_kernel(call)
    return sent._replace(offset=sent.offset.masked_fill(on_lower_edge(sent), reach(call)))


def _convolve(sent: ConvCall) -> Tensor:
    tensors, (_, *steps) = (sent.input, sent.offset, sent.mask, sent.weight), sent.window
    return mx_driving.call_kernel(_FUNCTION, *tensors, None, *steps, sent.groups, 1)


BACKEND = MxDrivingConv()
