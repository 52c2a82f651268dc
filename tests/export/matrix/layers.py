"""The matrix's rows. Each is a model of one image, from which it derives all its other tensors.

So offsets, levels and boxes change with the image, and a graph that froze one would show it.
"""

import importlib
import itertools
from typing import NamedTuple

import pytest
import torch
import torchvision
from torch import nn

import deform_compat
from deform_compat.core.torch_state import is_dynamo_tracing
from tests.export.models import EARLY_NAME

CHANNELS = 8


class Model(nn.Module):
    """``function(image, *parts)``. A part is a layer, or the shape of a parameter."""

    channels = CHANNELS

    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.count = len(parts)
        for number, part in enumerate(parts):
            if not isinstance(part, nn.Module):
                part = nn.Parameter(torch.empty(part))
            setattr(self, f"part{number}", part)
        for parameter in self.parameters():  # Offset layers start at zero, which would hide faults.
            nn.init.uniform_(parameter, -0.3, 0.3)

    def forward(self, x):
        return self.function(x, *[getattr(self, f"part{number}") for number in range(self.count)])


class Row(NamedTuple):
    make: object  # It gives the model, under ``patch(extensions=True)``.
    traits: frozenset  # What the ways must know of it.


ROWS = {}

# The traits.
CONV2D = "a 2-D convolution"
ATTENTION = "attention"
AGGREGATION = "an aggregation"
POOLING = "a pooling"
ADAPTIVE = "its boxes decide the number of samples"
AUTOGRAD_FUNCTION = "someone's own autograd function"
EARLY = "it calls a name that was imported before the patch"
ROUNDS_LOCATIONS = "it rounds its locations to float16"
SIX_AXES = "its own code makes a tensor with six axes"
FIXES_SIZES = "its own code turns sizes into Python's integers, which torch.export then fixes"


def tolerance(traits):
    # A runtime may skip a cast to float16 and back. That moves a location by up to 2**-11.
    return {"rtol": 1e-5, "atol": 5e-3 if ROUNDS_LOCATIONS in traits else 2e-5}


def row(*traits, **choices):
    """Adds a row for each combination of the choices, which the function takes as keywords."""

    def add(function):
        for values in itertools.product(*choices.values()):
            chosen = dict(zip(choices, values))
            name = "-".join([function.__name__, *[f"{k}={v}" for k, v in chosen.items()]])
            own = {ADAPTIVE} if chosen.get("sampling_ratio") == 0 else set()
            own |= {SIX_AXES} if chosen.get("points") is False else set()
            ROWS[name] = Row(lambda chosen=chosen: function(**chosen), frozenset({*traits, *own}))

    return add


def build(name):
    torch.manual_seed(0)
    return ROWS[name].make().eval()


def project():
    return importlib.import_module("tests.export.matrix.project")


def mmcv():
    return pytest.importorskip("mmcv.ops", reason="mmcv-lite is not installed")


EITHER = (True, False)


# Convolutions.


class Voxelwise(nn.Linear):
    """It predicts a volume's offsets, since ExecuTorch has no Conv3d."""

    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 4, 1)).permute(0, 4, 1, 2, 3)


def convolution(function, rank, bias, mask, stride=1):
    taps = 3**rank
    sizes = {"stride": (stride,) * rank, "padding": (1,) * rank}

    def forward(x, offsets, masks, weight, biases):
        x = {1: as_line, 2: lambda x: x, 3: as_volume}[rank](x)
        optional = {"bias": biases if bias else None, "mask": masks(x).sigmoid() if mask else None}
        return function()(x, offsets(x), weight, **sizes, **optional)

    channels = CHANNELS // 2 if rank == 3 else CHANNELS
    conv = (nn.Conv1d, nn.Conv2d, None)[rank - 1]
    offsets, masks = [
        conv(channels, count, 3, **sizes) if conv else Voxelwise(channels, count)
        for count in (rank * taps, taps)
    ]
    return Model(forward, offsets, masks, (3, channels, *[3] * rank), (3,))


def as_line(x):
    return x.sum(2)


def as_volume(x):
    return torch.stack([x[:, :4], x[:, 4:]], dim=4)


@row(bias=EITHER, mask=EITHER)
def conv1d(bias, mask):
    return convolution(lambda: deform_compat.deform_conv1d, 1, bias, mask, stride=2)


@row(CONV2D, bias=EITHER, mask=EITHER)
def conv2d(bias, mask):
    return convolution(lambda: deform_compat.deform_conv2d, 2, bias, mask, stride=2)


@row(bias=EITHER, mask=EITHER)
def conv3d(bias, mask):
    return convolution(lambda: deform_compat.deform_conv3d, 3, bias, mask)


@row(CONV2D, bias=EITHER, mask=EITHER)
def torchvisions_layer(bias, mask):
    def forward(x, layer, offsets, masks):
        return layer(x, offsets(x), masks(x) if mask else None)

    layer = torchvision.ops.DeformConv2d(CHANNELS, 4, 3, padding=1, groups=2, bias=bias)
    return Model(forward, layer, nn.Conv2d(CHANNELS, 36, 1), nn.Conv2d(CHANNELS, 18, 1))


@row(CONV2D, EARLY, optional=EITHER)
def early_name(optional):
    return convolution(lambda: EARLY_NAME, 2, bias=optional, mask=optional)


def alone(layer):
    return Model(lambda x, layer: layer(x), layer)


@row(CONV2D)
def supplied_dcnv2():
    dcn_v2 = importlib.import_module("dcn_v2")
    return alone(dcn_v2.DCN(CHANNELS, 3, 3, 1, 1, deformable_groups=2))


@row(CONV2D, AUTOGRAD_FUNCTION, FIXES_SIZES)
def mmcv_conv():
    return alone(mmcv().DeformConv2dPack(CHANNELS, 4, 3, padding=1, deform_groups=2))


@row(CONV2D, AUTOGRAD_FUNCTION, FIXES_SIZES, bias=EITHER)
def mmcv_modulated_conv(bias):
    return alone(mmcv().ModulatedDeformConv2dPack(CHANNELS, 4, 3, padding=1, bias=bias))


@row(CONV2D, AUTOGRAD_FUNCTION)
def own_dcnv2():
    function = project().Dcnv2

    def forward(x, weight, bias, offsets, masks):
        return function.apply(x, weight, bias, offsets(x), masks(x))

    predictors = nn.Conv2d(CHANNELS, 18, 1), nn.Conv2d(CHANNELS, 9, 1)
    return Model(forward, (3, CHANNELS, 3, 3), (3,), *predictors)


@row(CONV2D, AUTOGRAD_FUNCTION)
def own_nlspn():
    function = project().Nlspn

    def forward(x, weight, bias, offsets):
        return function.apply(x, weight, bias, offsets(x))

    return Model(forward, (3, CHANNELS, 3, 3), (3,), nn.Conv2d(CHANNELS, 18, 1))


@row(AUTOGRAD_FUNCTION)
def own_d3d():
    function = project().Volume

    def forward(x, weight, bias, offsets):
        return function.apply(as_volume(x), weight, bias, offsets(as_volume(x)))

    return Model(forward, (3, 4, 3, 3, 3), (3,), Voxelwise(4, 81))


# Aggregations.


def channels_last(x):
    return x.permute(0, 2, 3, 1)


@row(AGGREGATION, remove_center=EITHER, scale=(1.0, 1.5))
def aggregate(remove_center, scale):
    taps = 14 if remove_center else 15
    window = {"kernel_size": (3, 5), "stride": (1, 2), "padding": (1, 2)}
    options = {"groups": 2, "offset_scale": scale, "remove_center": remove_center}

    def forward(x, offsets, masks):
        tensors = [channels_last(tensor) for tensor in (x, offsets(x), masks(x))]
        return deform_compat.deform_aggregate(*tensors, **window, **options)

    predictors = [nn.Conv2d(CHANNELS, values * taps, **window) for values in (4, 2)]
    return Model(forward, *predictors)


@row(AGGREGATION, remove_pointwise=EITHER, center_feature_scale=EITHER)
def supplied_dcnv4(remove_pointwise, center_feature_scale):
    def forward(x, layer):
        return layer(x.flatten(2).transpose(1, 2), (x.shape[2], x.shape[3]))

    options = {"without_pointwise": remove_pointwise, "center_feature_scale": center_feature_scale}
    layer = importlib.import_module("DCNv4").DCNv4(CHANNELS, group=2, dw_kernel_size=3, **options)
    return Model(forward, layer)


@row(AGGREGATION, AUTOGRAD_FUNCTION, remove_center=EITHER)
def own_dcnv3(remove_center):
    function = project().Dcnv3
    taps = 8 if remove_center else 9

    def forward(x, offsets, masks):
        x = channels_last(x)
        return function.apply(x, offsets(x), masks(x), remove_center)

    return Model(forward, nn.Linear(CHANNELS, 4 * taps), nn.Linear(CHANNELS, 2 * taps))


@row(AGGREGATION, AUTOGRAD_FUNCTION, softmax=EITHER)
def own_dcnv4(softmax):
    function = project().DCNv4Function

    def forward(x, packed):
        return function.apply(channels_last(x), packed(channels_last(x)), softmax)

    return Model(forward, nn.Linear(CHANNELS, 56))


# Attention. Each pixel of the image is a query, and there are two levels and two heads.


def split_last(tensor, sizes):
    """With ``unflatten``, ``dynamo=False`` would fix the other two sizes."""
    return tensor.reshape(tensor.shape[0], tensor.shape[1], *sizes)


class Levels(NamedTuple):
    queries: torch.Tensor  # [N, Q, channels]
    pixels: torch.Tensor  # [N, S, channels]
    sizes: list

    def value(self):
        return split_last(self.pixels, (2, CHANNELS // 2))


def levels_of(x):
    maps = x, nn.functional.avg_pool2d(x, 2)
    flat = [level.flatten(2).transpose(1, 2) for level in maps]
    sizes = [(level.shape[2], level.shape[3]) for level in maps]
    return Levels(flat[0], torch.cat(flat, dim=1), sizes)


def shapes_and_starts(x):
    """Free sizes are counted, which every tracer follows."""
    height, width = x.shape[2:]
    if not is_dynamo_tracing() and type(height) is int:
        shapes = torch.tensor([[height, width], [height // 2, width // 2]])
        return shapes, torch.tensor([0, height * width])
    ones = torch.ones_like(x[0, 0], dtype=torch.int64)
    size = torch.stack([ones[:, 0].sum(), ones[0].sum()])
    shapes = torch.stack([size, (size.float() / 2).long()])
    area = size[0] * size[1]
    return shapes, torch.stack([area * 0, area])


@row(ATTENTION, points=EITHER, shapes=("list", "tensor"))
def attention(points, shapes):
    axes = (2, 6) if points else (2, 2, 3)

    def forward(x, locations, weights):
        levels = levels_of(x)
        return deform_compat.deform_attention(
            levels.value(),
            levels.sizes if shapes == "list" else shapes_and_starts(x)[0],
            split_last(locations(levels.queries), (*axes, 2)) + 0.5,
            split_last(weights(levels.queries), axes),
            points=[2, 4] if points else None,
        )

    return Model(forward, nn.Linear(CHANNELS, 24), nn.Linear(CHANNELS, 12))


@row(ATTENTION)
def attention_on_one_level():
    def forward(x, locations, weights):
        pixels = levels_of(x).queries
        return deform_compat.deform_attention(
            split_last(pixels, (2, CHANNELS // 2)),
            [(x.shape[2], x.shape[3])],
            split_last(locations(pixels), (2, 3, 2)) + 0.5,
            split_last(weights(pixels), (2, 3)),
            points=[3],
        )

    return Model(forward, nn.Linear(CHANNELS, 12), nn.Linear(CHANNELS, 6))


def attending(function):
    def forward(x, locations, weights):
        levels = levels_of(x)
        return function.apply(
            levels.value(),
            *shapes_and_starts(x),
            split_last(locations(levels.queries), (2, 2, 3, 2)) + 0.5,
            split_last(weights(levels.queries), (2, 2, 3)),
        )

    return Model(forward, nn.Linear(CHANNELS, 24), nn.Linear(CHANNELS, 12))


@row(ATTENTION, AUTOGRAD_FUNCTION, SIX_AXES)
def own_attention():
    return attending(project().Attention)


@row(ATTENTION, AUTOGRAD_FUNCTION, SIX_AXES)
def mmcv_attention():
    function = mmcv().multi_scale_deform_attn.MultiScaleDeformableAttnFunction

    class WithStep:
        apply = staticmethod(lambda *tensors: function.apply(*tensors, 64))

    return attending(WithStep)


@row(ATTENTION, AUTOGRAD_FUNCTION)
def own_flash_attention():
    function = project().FlashDeformAttnFunction

    def forward(x, packed):
        levels = levels_of(x)
        by_head = split_last(packed(levels.queries), (2, 18)) + 0.5
        return function.apply(levels.value(), *shapes_and_starts(x), by_head)

    return Model(forward, nn.Linear(CHANNELS, 36))


@row(ATTENTION, ROUNDS_LOCATIONS, boxes=EITHER, padding_mask=EITHER)
def supplied_flash_attention(boxes, padding_mask):
    def forward(x, layer, references):
        levels = levels_of(x)
        points = split_last(references(levels.queries), (2, 4 if boxes else 2)).sigmoid()
        mask = levels.pixels[..., 0] > 1 if padding_mask else None
        return layer(levels.queries, points, levels.pixels, *shapes_and_starts(x), mask)

    layer = importlib.import_module("DCNv4").FlashDeformAttn(CHANNELS, 2, 2, 3)
    return Model(forward, layer, nn.Linear(CHANNELS, 8 if boxes else 4))


@row(ATTENTION, AUTOGRAD_FUNCTION, SIX_AXES, version=(2, 3))
def own_sparse4d(version):
    function = project().Views

    def forward(x, locations, weights):
        levels = levels_of(x)
        shapes, starts = shapes_and_starts(x)
        places = locations(levels.queries) + 0.5
        shares = weights(levels.queries)
        if version == 2:  # It has one point for each query, seen by one camera.
            tensors = places[..., None, :2], split_last(shares[..., :4], (1, 2, 2))
            return function.apply(levels.pixels[:, None], shapes, starts, *tensors)
        tensors = split_last(places, (3, 1, 2)), split_last(shares, (3, 1, 2, 2))
        return function.apply(levels.pixels, shapes[None], starts[None], *tensors)

    return Model(forward, nn.Linear(CHANNELS, 6), nn.Linear(CHANNELS, 12))


# Poolings, all at a spatial_scale of 0.5.


def boxes_of(x):
    """One for each row of each image. They differ in size, and some cross the image's edges."""
    first = x[:, :, :, 0].transpose(1, 2).flatten(0, 1)
    image = (torch.ones_like(x[:, 0, :, 0]).cumsum(0) - 1).reshape(-1, 1)
    start = first[:, :2] * 4 + 4
    return torch.cat([image, start, start + first[:, 2:4].abs() * 9 + 1], dim=1)


def shifts_of(x):
    """[boxes, 2, 2, 2]."""
    return x[:, :, :, 1].transpose(1, 2).reshape(-1, 2, 2, 2)


@row(POOLING, AUTOGRAD_FUNCTION, offset=EITHER, sampling_ratio=(0, 2))
def mmcv_pooling(offset, sampling_ratio):
    def forward(x, layer):
        return layer(x, boxes_of(x), shifts_of(x) if offset else None)

    return Model(forward, mmcv().DeformRoIPool((2, 2), 0.5, sampling_ratio))


@row(POOLING, AUTOGRAD_FUNCTION, ADAPTIVE)
def mmcv_modulated_pooling():
    layer = mmcv().ModulatedDeformRoIPoolPack((2, 3), CHANNELS, 4, spatial_scale=0.5)
    return Model(lambda x, layer: layer(x, boxes_of(x)), layer)


@row(POOLING, offset=EITHER)
def supplied_dcnv2_pooling(offset):
    options = {"group_size": 2, "sample_per_part": 2, "trans_std": 0.3, "deform_fc_dim": 4}
    layer = importlib.import_module("dcn_v2").DCNPooling(0.5, 3, 2, not offset, **options)
    return Model(lambda x, layer: layer(x, boxes_of(x)), layer)


@row(POOLING, AUTOGRAD_FUNCTION, name=("Dcnv2Pooling", "MmdetPooling"))
def own_pooling(name):
    function = getattr(project(), name)
    return Model(lambda x: function.apply(x, boxes_of(x), shifts_of(x)))
