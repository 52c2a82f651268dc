from unittest import mock

from easyocr.DBNet.backbones import deformable_resnet18

from recipes.comparison import compare, image
from recipes.references import flat_modulated_conv

model = deformable_resnet18(pretrained=False)
input = image()
name = "easyocr.DBNet.assets.ops.dcn.modules.deform_conv.modulated_deform_conv"
compare("DBNet's backbone", model, lambda: model(input), mock.patch(name, flat_modulated_conv))
