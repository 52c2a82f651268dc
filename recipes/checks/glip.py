import sys
from unittest import mock

import torch
from maskrcnn_benchmark.config import cfg
from maskrcnn_benchmark.layers import DyHead

from recipes.comparison import awakened, compare
from recipes.references import flat_modulated_conv

cfg.MODEL.DYHEAD.USE_DFCONV = cfg.MODEL.DYHEAD.USE_GN = cfg.MODEL.DYHEAD.USE_DYFUSE = True
cfg.MODEL.DYHEAD.NUM_CONVS, cfg.MODEL.DYHEAD.CHANNELS = 2, 256
model = awakened(DyHead(cfg, 256))
maps = [torch.randn(1, 256, 16 // n, 24 // n) for n in (1, 2, 4)]
layers = sys.modules["maskrcnn_benchmark.layers.deform_conv"]
reference = mock.patch.object(layers, "modulated_deform_conv", flat_modulated_conv)
compare("DyHead", model, lambda: model(maps), reference)
