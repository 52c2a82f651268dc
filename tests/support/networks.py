"""Small networks around each operator."""

import torch
import torchvision
from torch import nn

import deform_compat
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.conv import CONV


class ConvBlock(nn.Module):
    operator = CONV

    def __init__(self, channels):
        super().__init__()
        self.predict = nn.Conv2d(channels, 27, 3, 1, 1)
        self.conv = torchvision.ops.DeformConv2d(channels, channels, 3, 1, 1)

    def forward(self, x):
        offset, mask = self.predict(x).split([18, 9], dim=1)
        return torch.tanh(self.conv(x, offset, mask.sigmoid()))


class AttentionBlock(nn.Module):
    operator = ATTENTION

    def __init__(self, channels):
        super().__init__()
        self.predict, self.value = nn.Linear(channels, 18), nn.Linear(channels, channels)

    def forward(self, x):
        pixels, (height, width) = x.flatten(2).transpose(1, 2), x.shape[2:]
        predicted = self.predict(pixels).unflatten(2, (2, 1, 3, 3))
        axes = [(torch.arange(n, dtype=x.dtype) + 0.5) / n for n in (height, width)]
        centres = torch.cartesian_prod(*axes).flip(1)[:, None, None, None]
        locations, weights = centres + predicted[..., :2] / width, predicted[..., 2].softmax(-1)
        value = self.value(pixels).unflatten(2, (2, -1))
        output = deform_compat.deform_attention(value, [(height, width)], locations, weights)
        return torch.tanh(output.transpose(1, 2).reshape(x.shape))
