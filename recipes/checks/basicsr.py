from unittest import mock

import torch
from basicsr.archs.edvr_arch import EDVR
from basicsr.ops.dcn import DeformConvPack, ModulatedDeformConvPack

from recipes.comparison import compare, image
from recipes.references import conv, modulated_conv

model = EDVR()
frames = torch.rand(1, 5, 3, 16, 24)
compare("EDVR-M", model, lambda: model(frames))

layers = torch.nn.Sequential(DeformConvPack(3, 4, 3, padding=1), ModulatedDeformConvPack(4, 4, 3))
input = image()
their_globals = DeformConvPack.forward.__globals__
reference = mock.patch.dict(their_globals, deform_conv=conv, modulated_deform_conv=modulated_conv)
compare("DeformConvPack and ModulatedDeformConvPack", layers, lambda: layers(input), reference)
