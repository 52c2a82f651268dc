"""Random convolutions, and the layers that are checked and timed."""

from typing import Any

from deform_compat.operators import window
from deform_compat.operators.conv.call import ConvCall, validate
from deform_compat.operators.draw import Draw
from deform_compat.operators.window import Layer

CASES: dict[str, dict[str, Any]] = {
    **window.CASES,
    "no mask or bias": {"mask": False, "bias": False},
    "13 channels": {"in_channels": 13, "out_channels": 5},
    "offset groups": {"in_channels": 32, "offset_groups": 4},
    "weight groups": {"in_channels": 64, "out_channels": 64, "groups": 8},
    "both kinds of groups": {"in_channels": 24, "groups": 2, "offset_groups": 3},
    "depthwise": {"groups": 8},
    "64 channels": {"in_channels": 64, "out_channels": 128},
    "256 channels": {"in_channels": 256, "out_channels": 64, "batch": 1},
    "realistic width": {**window.WIDE_ROWS, "in_channels": 256},
    # The weight's gradient is then a sum of over 2**15 terms.
    "realistic area": {
        **{"batch": 1, "size": (130, 260), "kernel": 1, "padding": 0},
        **{"in_channels": 16, "out_channels": 16},
    },
}

MODEL_LAYERS = (
    Layer("bevformer-256", 2, 256, 256, 58, 100),
    Layer("bevformer-512", 2, 512, 512, 29, 50),
    Layer("bevformer-512-groups8", 2, 512, 512, 29, 50, groups=8),
    Layer("resnet-dcn-stride2", 2, 128, 128, 100, 168, stride=2),
    Layer("fairmot-64", 1, 64, 64, 152, 272),
    Layer("edvr", 1, 64, 64, 180, 320, offset_groups=8),
    Layer("basicvsr++", 1, 128, 64, 64, 112, offset_groups=16),
    Layer("propainter", 1, 128, 128, 60, 108, offset_groups=16),
    Layer("birefnet-7x7", 1, 64, 256, 64, 64, kernel=7),
    Layer("birefnet-1x1", 1, 64, 256, 128, 128, kernel=1),
    Layer("aliked", 1, 32, 64, 96, 128, mask=False),
)

# Of other kinds: many weight groups, channel counts that are no power of two, small maps and
# large batches.
OTHER_LAYERS = (
    Layer("resnext-32x8", 1, 256, 256, 100, 168, groups=32),
    Layer("resnext-32x16", 2, 512, 512, 50, 84, groups=32),
    Layer("resnext-64x32", 2, 2048, 2048, 25, 42, groups=64),
    Layer("depthwise-5x5", 2, 96, 96, 56, 56, kernel=5, groups=96, mask=False),
    Layer("96-channels", 4, 96, 96, 56, 56),
    Layer("144-channels-12-groups", 1, 144, 144, 64, 64, offset_groups=12),
    Layer("pyramid-13x21", 1, 256, 256, 13, 21),
    Layer("7x7-map", 1, 512, 512, 7, 7),
    Layer("14x14-batch-16", 16, 256, 256, 14, 14),
    Layer("32x32-batch-64", 64, 64, 64, 32, 32),
    Layer("centernet-512-to-256", 8, 512, 256, 16, 16),
)


def random_conv(
    in_channels: int = 8,
    out_channels: int = 8,
    groups: int = 1,
    offset_groups: int = 1,
    mask: bool = True,
    bias: bool = True,
    **common: Any,
) -> ConvCall:
    like = window.Sample(**common)
    (frame, size, grid), draw = like.geometry(), Draw(like.seed, like.device)
    taps, exact = frame.kernel[0] * frame.kernel[1], like.offset_dtype or like.dtype
    bound = 3 / max(in_channels // groups * taps, 1) ** 0.5
    tensors = (
        draw((like.batch, in_channels, *size), like.dtype),
        draw((like.batch, 2 * offset_groups * taps, *grid), exact, like.spread, like.whole),
        draw((out_channels, in_channels // groups, *frame.kernel), like.dtype, bound),
        draw((out_channels,), like.dtype) if bias else None,
        draw((like.batch, offset_groups * taps, *grid), exact) if mask else None,
    )
    return validate(tensors, (*frame[1:], False, False))
