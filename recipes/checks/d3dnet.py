from unittest import mock

import torch
from dcn.functions import DeformConvFunction
from model import Net

from recipes.comparison import compare
from recipes.references import conv3d

model = Net(upscale_factor=4)
frames = torch.randn(1, 1, 7, 12, 10)
reference = mock.patch.object(DeformConvFunction, "apply", conv3d)
compare("the whole model", model, lambda: model(frames), reference)
