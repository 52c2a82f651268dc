"""The mx_driving back end for ``deform_conv2d``."""

import math

import torch
from torch import Tensor

from deform_compat.core.dtypes import dtype_name
from deform_compat.npu import mx_driving
from deform_compat.npu.base import AscendConv, for_kernel, over_limit
from deform_compat.npu.probe_layer import ProbeLayer
from deform_compat.operators.backend import by_autograd
from deform_compat.operators.base import Gradients, Wanted
from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.conv.decomposition import on_lower_edge
from deform_compat.operators.conv.nonfinite import mark_nan_samples, reach
from deform_compat.operators.window import Window

_FUNCTION = "modulated_deform_conv2d"
# The function rejects other kernel sizes. At some channel counts it silently ignores any other
# stride, padding or dilation.
_WINDOW = Window(kernel=(3, 3), stride=(1, 1), padding=(1, 1), dilation=(1, 1))
_CHANNEL_STEP = 64
# Other layers have a kernel that reads the gradient as N, H, C, W, but is sent N, H, W, C.
_TRAINABLE_CHANNELS = (256, 512)
# The kernels' source has these limits, but does not check them.
_MOST_CHANNELS = 512  # The backward sums a sample's channels in 8 slots of 64.
_GROUP_STEP = 8  # A weight group's channels are copied in blocks of 32 bytes.
_MOST_COLUMNS = 256  # A whole output row's coordinates are held in on-chip memory.
_MOST_IMAGES_OR_ROWS = 2**15 - 1  # They have 16-bit indices.


class MxDrivingConv(AscendConv):
    name = "mx_driving"

    def limits_exceeded(self, call: ConvCall) -> list[str]:
        if missing := mx_driving.missing(_FUNCTION):
            return missing
        reasons = [
            f"it needs {name} {needed}, got {pair}"
            for name, pair, needed in zip(Window._fields, call.window, _WINDOW)
            if pair != needed
        ]
        if call.input.dtype != torch.float32:
            reasons.append(f"it needs float32, got {dtype_name(call.input.dtype)}")
        if call.offset_groups != 1:
            reasons.append(f"it needs one offset group, got {call.offset_groups}")
        is_trainable = call.groups == 1 and call.input.shape[1] in _TRAINABLE_CHANNELS
        if call.training and not is_trainable:
            reasons.append("its backward is right only for 256 or 512 channels in one group")
        return reasons + _size_reasons(call)

    def probe_layer(self, call: ConvCall) -> ProbeLayer:
        """The probe has the call's own channels and groups, since they choose among the kernels."""
        return ProbeLayer(
            in_channels=call.input.shape[1],
            out_channels=math.lcm(_CHANNEL_STEP, call.groups),
            groups=call.groups,
            offset_groups=1,
            window=_WINDOW,
        )

    def forward(self, call: ConvCall) -> Tensor:
        output = _convolve_without_bias(_for_fused_kernel(call))
        output = mark_nan_samples(output, call)
        if call.bias is not None:
            output.add_(call.bias.reshape(-1, 1, 1))
        return output

    def backward(self, call: ConvCall, grad: Tensor, wanted: Wanted) -> Gradients:
        sent = _for_fused_kernel(call)._replace(bias=None)
        found = by_autograd(_convolve_without_bias, sent, grad)
        if "bias" in wanted:
            found["bias"] = grad.sum(dim=(0, 2, 3))
        return found


def _size_reasons(call: ConvCall) -> list[str]:
    batch, channels, height, width = call.input.shape
    outputs, per_group = call.weight.shape[:2]
    reasons = []
    if channels % _CHANNEL_STEP != 0 or outputs % _CHANNEL_STEP != 0:
        reasons.append(
            f"it needs channels in multiples of {_CHANNEL_STEP}, got {channels} to {outputs}"
        )
    elif per_group % _GROUP_STEP != 0:
        reasons.append(f"it needs a multiple of {_GROUP_STEP} channels per group, got {per_group}")
    reasons += over_limit("input channels", channels, _MOST_CHANNELS)
    reasons += over_limit("images", batch, _MOST_IMAGES_OR_ROWS)
    reasons += over_limit("rows", height, _MOST_IMAGES_OR_ROWS)
    reasons += over_limit("columns", width, _MOST_COLUMNS)
    return reasons


def _for_fused_kernel(call: ConvCall) -> ConvCall:
    """Does what ``for_kernel`` does, and moves the samples at exactly -1 well outside the image.

    The kernel reads the border for them, which leaks a NaN there and gives them a slope that
    torch_npu's kernel does not. A model's gradients should not depend on what it imported.
    """
    sent = for_kernel(call)
    return sent._replace(offset=sent.offset.masked_fill(on_lower_edge(sent), reach(call)))


def _convolve_without_bias(sent: ConvCall) -> Tensor:
    bias = None  # The function takes a bias, but silently drops it.
    return mx_driving.kernel(_FUNCTION)(
        sent.input,
        sent.offset,
        sent.mask,
        sent.weight,
        bias,
        sent.window.stride,
        sent.window.padding,
        sent.window.dilation,
        sent.groups,
        1,  # It has one offset group, whatever it is told.
    )


BACKEND = MxDrivingConv()
