"""A stand-in for the reader's model, on torchvision's layer."""

from torch import nn
from torchvision.ops import DeformConv2d


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Conv2d(3, 18, 3, padding=1)
        self.conv = DeformConv2d(3, 8, 3, padding=1)

    def forward(self, image):
        return self.conv(image, self.offset(image))


def build_model():
    return Model()
