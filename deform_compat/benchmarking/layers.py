"""The layers to time."""

from __future__ import annotations

from typing import NamedTuple


class Layer(NamedTuple):
    """Padding keeps the size at stride 1. For an aggregation, ``groups`` are its only groups."""

    name: str
    batch: int
    in_channels: int
    out_channels: int
    height: int
    width: int
    kernel: int = 3
    stride: int = 1
    groups: int = 1
    offset_groups: int = 1
    mask: bool = True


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

AGGREGATE_LAYERS = (
    Layer("56x56", 8, 128, 128, 56, 56, groups=4),
    Layer("28x28", 8, 256, 256, 28, 28, groups=8),
    Layer("14x14", 8, 512, 512, 14, 14, groups=16),
    Layer("7x7", 8, 1024, 1024, 7, 7, groups=32),
)
