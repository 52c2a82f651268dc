from unittest import mock

from backbones import deformable_resnet18
from decoders import SegDetector
from torch import nn

from recipes.comparison import compare, image
from recipes.references import flat_modulated_conv

head = SegDetector([64, 128, 256, 512], adaptive=True)
model, input = nn.Sequential(deformable_resnet18(pretrained=False), head), image()
reference = mock.patch(
    "assets.ops.dcn.modules.deform_conv.modulated_deform_conv", flat_modulated_conv
)
compare("the backbone", model, lambda: model[0](input), reference)
