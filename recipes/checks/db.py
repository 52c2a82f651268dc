from unittest import mock

from backbones import deformable_resnet18
from decoders import SegDetector
from torch import nn

from recipes.comparison import compare, image
from recipes.references import flat_modulated_conv

head = SegDetector([64, 128, 256, 512], adaptive=True)
backbone = deformable_resnet18(pretrained=False)
model = nn.Sequential(backbone, head)
input = image()
reference = mock.patch(
    "assets.ops.dcn.modules.deform_conv.modulated_deform_conv", flat_modulated_conv
)
compare("the backbone", model, lambda: backbone(input), reference)
