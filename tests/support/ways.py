"""The ways in which a program reaches the operator, each with ``deform_conv2d``'s signature."""

import pytest
import torch
import torchvision
from torch.nn.modules.utils import _pair
from torchvision.ops import deform_conv2d as early_name

from deform_compat.dispatch.routing import reasons
from deform_compat.operators.conv.samples import random_conv

assert early_name.__module__.startswith("torchvision"), "imported while patched"


def attribute(*args, **kwargs):
    return torchvision.ops.deform_conv2d(*args, **kwargs)


class _Layer(torchvision.ops.DeformConv2d):
    def reset_parameters(self):
        """They are about to be replaced, and vmap allows no random numbers."""


def module(input, offset, weight, bias=None, stride=1, padding=0, dilation=1, mask=None):
    layer = _Layer(1, 1, 1, stride, padding, dilation)
    del layer.weight, layer.bias
    layer.weight, layer.bias = weight, bias
    return layer(input, offset, mask)


def operator(input, offset, weight, bias=None, stride=1, padding=0, dilation=1, mask=None):
    return torch.ops.torchvision.deform_conv2d(
        input,
        weight,
        offset,
        input.new_zeros(len(input), 0) if mask is None else mask,
        input.new_zeros(weight.shape[0]) if bias is None else bias,
        *_pair(stride),
        *_pair(padding),
        *_pair(dilation),
        input.shape[1] // max(weight.shape[1], 1),
        offset.shape[1] // max(2 * weight.shape[-2] * weight.shape[-1], 1),
        mask is not None,
    )


WAYS = {"function": attribute, "module": module, "early_name": early_name, "operator": operator}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
# An earlier name runs torchvision's own Python first, and the operator takes only integers.
each_swapped_way = pytest.mark.parametrize("way", [attribute, module], ids=["function", "module"])
needs_torchvision_float16 = pytest.mark.skipif(
    torch.__version__ < "2.2", reason="stock has no float16 on a CPU with this torch"
)


def own_backend(call=None):
    """Where a CPU call goes when native declines: the compiled kernel, if it was built."""
    return "portable" if reasons("cpu", call or random_conv()) else "cpu"
