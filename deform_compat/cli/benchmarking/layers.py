"""The layers that are timed, as options of each operator's ``sample``."""

from __future__ import annotations

from collections.abc import Sequence

from deform_compat.core.arguments import Sizes

Layer = dict[str, object]
Layers = dict[str, Layer]  # by name


def _sliding_window(batch: int, size: Sizes, kernel: int) -> Layer:
    """The padding keeps the image's size at stride 1."""
    return {"batch": batch, "size": size, "kernel": kernel, "padding": kernel // 2}


def conv(
    batch: int, in_channels: int, out_channels: int, *size: int, kernel: int = 3, **options: object
) -> Layer:
    window = _sliding_window(batch, size, kernel)
    return {**window, "in_channels": in_channels, "out_channels": out_channels, **options}


def aggregate(
    batch: int, channels: int, *size: int, kernel: int = 3, groups: int = 1, **options: object
) -> Layer:
    window = _sliding_window(batch, size, kernel)
    return {**window, "channels": channels, "groups": groups, "offset_scale": 2.0, **options}


def _attention(
    batch: int, queries: int | None, levels: Sequence[Sizes], **options: object
) -> Layer:
    """With None for ``queries`` there is one for each pixel, as in an encoder."""
    return {
        "batch": batch,
        "queries": queries,
        "levels": levels,
        "heads": 8,
        "depth": 32,
        **options,
    }


# The (height, width) of each level of attention.
_DETR = ((100, 167), (50, 84), (25, 42), (13, 21))
_DINO = ((100, 134), (50, 67), (25, 34), (13, 17))
_BEVFORMER = ((116, 200), (58, 100), (29, 50), (15, 25))
_RT_DETR = ((80, 80), (40, 40), (20, 20))

# Layers of real models, by the operator's short name.
MODELS: dict[str, Layers] = {
    "conv": {
        "bevformer-256": conv(2, 256, 256, 58, 100),
        "bevformer-512": conv(2, 512, 512, 29, 50),
        "bevformer-512-groups8": conv(2, 512, 512, 29, 50, groups=8),
        "resnet-dcn-stride2": conv(2, 128, 128, 100, 168, stride=2),
        "fairmot-64": conv(1, 64, 64, 152, 272),
        "edvr": conv(1, 64, 64, 180, 320, offset_groups=8),
        "basicvsr++": conv(1, 128, 64, 64, 112, offset_groups=16),
        "propainter": conv(1, 128, 128, 60, 108, offset_groups=16),
        "birefnet-7x7": conv(1, 64, 256, 64, 64, kernel=7),
        "birefnet-1x1": conv(1, 64, 256, 128, 128, kernel=1),
        "aliked": conv(1, 32, 64, 96, 128, mask=False),
    },
    "conv1d": {"256-channels": conv(8, 256, 256, 1000)},
    "conv3d": {
        "d3dnet": conv(1, 64, 64, 7, 64, 64, mask=False),
        "d-lka-former": conv(2, 32, 32, 32, 32, 32, mask=False),
        "d-lka-depthwise-5x5x5": conv(1, 32, 32, 32, 32, 32, kernel=5, groups=32, mask=False),
        # This one is made up: D3Dnet's, with the offset groups and mask of EDVR.
        "video-8-offset-groups": conv(1, 64, 64, 7, 64, 64, offset_groups=8),
    },
    "aggregate": {
        "56x56": aggregate(8, 128, 56, 56, groups=4),
        "28x28": aggregate(8, 256, 28, 28, groups=8),
        "14x14": aggregate(8, 512, 14, 14, groups=16),
        "7x7": aggregate(8, 1024, 7, 7, groups=32),
    },
    "attention": {
        "deformable-detr-encoder": _attention(2, None, _DETR),
        "deformable-detr-decoder": _attention(2, 300, _DETR),
        "mask2former-pixel-decoder": _attention(2, None, ((32, 32), (64, 64), (128, 128))),
        "groundingdino-encoder": _attention(1, None, _DINO),
        "groundingdino-decoder": _attention(1, 900, _DINO),
        "rt-detr-decoder": _attention(1, 300, _RT_DETR),
        "rt-detr-decoder-train": _attention(4, 500, _RT_DETR),
        "d-fine-decoder": _attention(1, 300, _RT_DETR, points=(3, 6, 3)),
        "rf-detr-medium": _attention(1, 300, ((36, 36),), points=2, heads=16, depth=16),
        "rf-detr-medium-train": _attention(4, 3900, ((36, 36),), points=2, heads=16, depth=16),
        "bevformer-base-spatial": _attention(6, 9680, _BEVFORMER, points=8),
        "bevformer-base-temporal": _attention(2, None, ((200, 200),)),
    },
}

# These have many weight groups, channel counts that are no power of two, small maps or big batches.
OTHER: dict[str, Layers] = {
    "conv": {
        "resnext-32x8": conv(1, 256, 256, 100, 168, groups=32),
        "resnext-32x16": conv(2, 512, 512, 50, 84, groups=32),
        "resnext-64x32": conv(2, 2048, 2048, 25, 42, groups=64),
        "depthwise-5x5": conv(2, 96, 96, 56, 56, kernel=5, groups=96, mask=False),
        "96-channels": conv(4, 96, 96, 56, 56),
        "144-channels-12-groups": conv(1, 144, 144, 64, 64, offset_groups=12),
        "pyramid-13x21": conv(1, 256, 256, 13, 21),
        "7x7-map": conv(1, 512, 512, 7, 7),
        "14x14-batch-16": conv(16, 256, 256, 14, 14),
        "32x32-batch-64": conv(64, 64, 64, 32, 32),
        "centernet-512-to-256": conv(8, 512, 256, 16, 16),
    }
}
