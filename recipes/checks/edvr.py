from unittest import mock

import torch
from basicsr.models.archs import arch_util
from basicsr.models.archs.edvr_arch import EDVR

from recipes.comparison import compare
from recipes.references import modulated_conv

model = EDVR()
frames = torch.rand(1, 5, 3, 16, 24)
reference = mock.patch.object(arch_util, "modulated_deform_conv", modulated_conv)
compare("EDVR-M", model, lambda: model(frames), reference)
