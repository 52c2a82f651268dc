"""A size past a limit is refused before any cast, pad or reshape has copied a tensor."""

from contextlib import nullcontext
from importlib import import_module

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import deform_compat
from deform_compat import deform_aggregate, deform_attention
from deform_compat.operators.attention.call import AttentionTensors
from tests.support import ways
from tests.support.memory import peak_bytes

LONG = 2**29 + 1
MANY_POINTS = 2**17


class Watcher(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **(kwargs or {}))


def hollow(*shape, dtype=torch.float32):
    """A tensor of any size, with one value of memory."""
    return torch.zeros((), dtype=dtype).expand(shape)


def uneven(*shape):
    """Like ``hollow``, but its fourth and fifth axes cannot be joined without a copy."""
    later_axes = [1] * (len(shape) - 4)
    return torch.zeros(shape[3]).view(-1, *later_axes).expand(shape)


def convolution(function, image, padding, channels=1, dtype=torch.float32):
    rank = len(image)
    weight = hollow(1, channels, *[2] * rank)
    input = hollow(1, channels, *image, dtype=dtype)
    offset = hollow(1, rank * 2**rank, *image)
    return function(input, offset, weight, padding=padding)


def aggregation():
    input = hollow(1, 1, LONG, 1, dtype=torch.half)
    offset = hollow(1, 1, LONG, 2, dtype=torch.half)
    mask = hollow(1, 1, LONG, 1, dtype=torch.bfloat16)
    return deform_aggregate(input, offset, mask, kernel_size=1)


def attention_arguments(points=MANY_POINTS, depth=1):
    samples = (1, 64, 1, 2, points)
    return AttentionTensors(
        value=hollow(1, 2, 1, depth),
        spatial_shapes=torch.ones(2, 2, dtype=torch.int64),
        locations=uneven(*samples, 2),
        weights=uneven(*samples),
    )


def supplied_attention():
    value, shapes, locations, weights = attention_arguments()
    extension = import_module("MultiScaleDeformableAttention")
    return extension.ms_deform_attn_forward(value.half(), shapes, None, locations, weights, 64)


def flash_attention():
    given = attention_arguments()
    packed_samples = hollow(1, 64, 1, 6 * MANY_POINTS)
    function = import_module("DCNv4.functions").FlashDeformAttnFunction
    return function.apply(given.value, given.spatial_shapes, None, packed_samples, 64, MANY_POINTS)


def sparse4d():
    samples = (1, 64, MANY_POINTS, 1)
    features = hollow(1, 1, 1)
    shapes = torch.ones(1, 1, 2, dtype=torch.int64)
    starts = shapes[..., 0]
    locations = hollow(*samples, 2)
    weights = hollow(*samples, 1, 1)
    extension = import_module("deformable_aggregation_ext")
    return extension.deformable_aggregation_forward(features, shapes, starts, locations, weights)


def dcnv4():
    input = hollow(1, 1, LONG, 1)
    offset_mask = hollow(1, 1, LONG - 1, 8)
    window = (1, 2, 1, 1, 0, 0, 1, 1)  # The kernel, stride, padding and dilation, as pairs.
    layer = (1, 1, 1.0, 256, False)  # Groups, their channels, scale, im2col_step, remove_center.
    return import_module("DCNv4.ext").dcnv4_forward(
        input, offset_mask, *window, *layer, 8, 512, True
    )


def dcn_v2_backward():
    input = hollow(1, 1, 1, LONG)
    weight = hollow(1, 1, 1, 1)
    bias = hollow(1)
    offset = hollow(1, 2, 1, LONG, dtype=torch.half)
    mask = hollow(1, 1, 1, LONG)
    grad = hollow(1, 1, 1, LONG)
    window = (1, 1, 1, 1, 0, 0, 1, 1)  # The kernel, stride, padding and dilation, as pairs.
    return import_module("_ext").dcn_v2_backward(
        input, weight, bias, offset, mask, grad, *window, 1
    )


CALLS = {
    "same": lambda: convolution(ways.attribute, (1, LONG), "same"),
    "same, just past": lambda: convolution(ways.attribute, (1, 2**29), "same"),
    "same, channels": lambda: convolution(ways.attribute, (2, 2), "same", channels=LONG),
    "same, 1-D": lambda: convolution(deform_compat.deform_conv1d, (LONG,), "same"),
    "same, 3-D": lambda: convolution(deform_compat.deform_conv3d, (1, 1, LONG), "same"),
    "a volume's depth": lambda: convolution(deform_compat.deform_conv3d, (LONG, 1, 1), "same"),
    "half": lambda: convolution(ways.attribute, (2, LONG), 0, dtype=torch.bfloat16),
    "operator": lambda: convolution(ways.operator, (2, LONG), 0, dtype=torch.bfloat16),
    "aggregation": aggregation,
    "points": lambda: deform_attention(*attention_arguments()),
    "points in all": lambda: deform_attention(*attention_arguments(points=2**15 + 1)),
    "attention's channels": lambda: deform_attention(*attention_arguments(2**15, LONG)),
    "levels": lambda: deform_attention(
        hollow(1, 0, 1, 1),
        hollow(2**24, 2, dtype=torch.int32),
        hollow(1, 1, 1, 2**24, 0, 2),
        hollow(1, 1, 1, 2**24, 0),
    ),
    "supplied attention": supplied_attention,
    "flash attention": flash_attention,
    "Sparse4D": sparse4d,
    "DCNv4": dcnv4,
    "DCNv2's backward": dcn_v2_backward,
}
MODES = {"eager": nullcontext, "autocast": lambda: torch.autocast("cpu"), "watched": Watcher}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("call", CALLS)
def test_nothing_is_copied(call, mode):
    def refused():
        with MODES[mode](), pytest.raises(RuntimeError, match=r"must be .*at most \d+"):
            CALLS[call]()

    deform_compat.patch(fast=True, extensions=True)
    assert peak_bytes(refused) < 2**12
    assert deform_compat.stats() == {}
