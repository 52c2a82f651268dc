import sys
from unittest import mock

import torch
from maskrcnn_benchmark.config import cfg
from maskrcnn_benchmark.layers import DyHead

from recipes.comparison import awakened, compare
from recipes.references import flat_modulated_conv

cfg.MODEL.DYHEAD.USE_DFCONV = True
cfg.MODEL.DYHEAD.USE_GN = True
cfg.MODEL.DYHEAD.USE_DYFUSE = True
cfg.MODEL.DYHEAD.NUM_CONVS = 2
cfg.MODEL.DYHEAD.CHANNELS = 256
model = awakened(DyHead(cfg, 256))
maps = [torch.randn(1, 256, 16 // stride, 24 // stride) for stride in (1, 2, 4)]
layers = sys.modules["maskrcnn_benchmark.layers.deform_conv"]
reference = mock.patch.object(layers, "modulated_deform_conv", flat_modulated_conv)
compare("DyHead", model, lambda: model(maps), reference)
