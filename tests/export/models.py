"""Small deformable models. Their offset layers are random, so that swapped axes would show."""

import pytest
import torch
import torchvision
from torch import nn

import deform_compat

# Exports are traced at one shape and run at the others: square, turned, and a batch of one.
TRACED, OTHER_SHAPES = (2, 9, 12), [(3, 14, 7), (1, 8, 8)]
EARLY_NAME = torchvision.ops.deform_conv2d  # a name imported before any patch
needs_jit = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace"
)


def image(model, shape=TRACED):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape[0], model.channels, *shape[1:], generator=generator)


def build(kind, *arguments, **keywords):
    torch.manual_seed(0)
    return kind(*arguments, **keywords).eval()


def assert_close(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual), expected, rtol=1e-5, atol=2e-5)


def assert_same_function(actual, model, shapes=OTHER_SHAPES):
    with torch.no_grad():
        for shape in shapes:
            assert_close(actual(image(model, shape)), model(image(model, shape)))


class Unmodulated(nn.Module):
    """No mask and no bias."""

    channels = 4

    def __init__(self):
        super().__init__()
        self.offset = nn.Conv2d(4, 18, 3, padding=1)
        self.deform = torchvision.ops.DeformConv2d(4, 5, 3, padding=1, bias=False)

    def forward(self, x):
        return self.deform(x, self.offset(x) * 4)


class Usual(nn.Module):
    """As it is most often written."""

    channels = 4

    def __init__(self):
        super().__init__()
        self.offset = nn.Conv2d(4, 18, 3, padding=1)
        self.deform = torchvision.ops.DeformConv2d(4, 4, 3, padding=1)

    def forward(self, x):
        return self.deform(x, self.offset(x))


class UsualAggregation(nn.Module):
    channels = 4

    def __init__(self):
        super().__init__()
        self.offset, self.mask = nn.Linear(4, 18), nn.Linear(4, 9)

    def forward(self, x):
        x = x.permute(0, 2, 3, 1)
        mask = self.mask(x).softmax(-1)
        return deform_compat.deform_aggregate(x, self.offset(x), mask, kernel_size=3, padding=1)


class Modulated(nn.Module):
    """A mask, both kinds of groups, and a window whose height and width differ in every way."""

    channels = 12

    def __init__(self):
        super().__init__()
        window = {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
        self.offset = nn.Conv2d(12, 36, **window)
        self.mask = nn.Conv2d(12, 18, **window)
        self.deform = torchvision.ops.DeformConv2d(12, 4, groups=2, **window)

    def forward(self, x):
        return self.deform(x, self.offset(x) * 4, self.mask(x).sigmoid())


class EarlyName(Modulated):
    def forward(self, x):
        weight, bias, mask = self.deform.weight, self.deform.bias, self.mask(x).sigmoid()
        return EARLY_NAME(x, self.offset(x) * 4, weight, bias, (2, 1), (1, 2), (1, 2), mask)


class SamePadding(nn.Module):
    channels = 4

    def __init__(self):
        super().__init__()
        self.offset = nn.Conv2d(4, 8, 1)
        self.weight = nn.Parameter(torch.randn(3, 4, 2, 2))

    def forward(self, x):
        return deform_compat.deform_conv2d(x, self.offset(x), self.weight, padding="same")


class Pointwise(nn.Module):
    """A 1x1 kernel with padding, so the output is larger than the input."""

    channels = 3

    def __init__(self):
        super().__init__()
        self.offset = nn.Conv2d(3, 2, kernel_size=1, padding=1)
        self.deform = torchvision.ops.DeformConv2d(3, 3, kernel_size=1, padding=1, bias=False)

    def forward(self, x):
        return self.deform(x, self.offset(x))


class Aggregating(nn.Module):
    channels = 6

    def __init__(self):
        super().__init__()
        self.offset = nn.Conv2d(6, 2 * 14 * 2, (3, 5), stride=(1, 2), padding=(1, 2))
        self.mask = nn.Conv2d(6, 2 * 14, (3, 5), stride=(1, 2), padding=(1, 2))

    def forward(self, x):
        return deform_compat.deform_aggregate(
            x.permute(0, 2, 3, 1),
            self.offset(x).permute(0, 2, 3, 1),
            self.mask(x).permute(0, 2, 3, 1),
            kernel_size=(3, 5),
            stride=(1, 2),
            padding=(1, 2),
            groups=2,
            offset_scale=1.5,
            remove_center=True,
        )


class Attending(nn.Module):
    """Each pixel attends around itself in two levels, with offsets in pixels as in DETR."""

    channels = 4

    def __init__(self):
        super().__init__()
        self.offset, self.weight = nn.Linear(4, 2 * 6 * 2), nn.Linear(4, 2 * 6)

    def forward(self, x):
        batch, _, height, width = x.shape
        levels = x, nn.functional.avg_pool2d(x, 2)
        value = torch.cat([level.flatten(2) for level in levels], dim=2).transpose(1, 2)
        queries = x.flatten(2).transpose(1, 2)
        rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        reference = torch.stack([columns, rows], dim=2).reshape(-1, 1, 1, 2).float() + 0.5
        pixels = reference + self.offset(queries).reshape(batch, -1, 2, 6, 2)
        return deform_compat.deform_attention(
            value.reshape(batch, -1, 2, 2),
            [(level.shape[2], level.shape[3]) for level in levels],
            torch.stack([pixels[..., 0] / width, pixels[..., 1] / height], dim=4),
            self.weight(queries).reshape(batch, -1, 2, 6).softmax(-1),
            points=[2, 4],
        )


class Supplied(nn.Module):
    """The supplied DCNv2, DCNv3 and DCNv4 in a row. It needs ``patch(extensions=True)``."""

    channels = 8

    def __init__(self):
        import dcn_v2
        import DCNv3
        import DCNv4

        super().__init__()
        self.v2 = dcn_v2.DCN(8, 8, 3, 1, 1, deformable_groups=2)
        self.v3, self.v3_offset_mask = DCNv3.dcnv3_forward, nn.Linear(8, 54)
        self.v4 = DCNv4.DCNv4(8, group=2, offset_scale=2.0)
        for layer in (self.v2.conv_offset_mask, self.v4.offset_mask):
            layer.reset_parameters()

    def forward(self, x):
        x = self.v2(x).permute(0, 2, 3, 1)
        predicted = self.v3_offset_mask(x)
        geometry = (3, 3, 1, 1, 1, 1, 1, 1, 2, 4, 1.0)
        x = self.v3(x, predicted[..., :36], predicted[..., 36:], *geometry, 256)
        return self.v4(x.flatten(1, 2), (x.shape[1], x.shape[2]))
