from unittest import mock

import numpy as np
import projects.mmdet3d_plugin.bevformer.modules  # noqa: F401 - it registers them
import torch
from mmcv import Config
from mmdet.models import build_backbone, build_neck
from mmdet.models.utils import build_transformer
from projects.mmdet3d_plugin.bevformer.modules import spatial_cross_attention as spatial
from projects.mmdet3d_plugin.bevformer.modules import temporal_self_attention as temporal

from recipes.comparison import compare, image
from recipes.references import for_mmcv

config = Config.fromfile("projects/configs/bevformer/bevformer_base.py").model
backbone = torch.nn.Sequential(build_backbone(config.img_backbone), build_neck(config.img_neck))
input = image()
compare("backbone and neck", backbone, lambda: backbone(input), *for_mmcv())


def camera(angle):
    """From the car's frame to the pixels of a 96 x 64 image."""
    ahead = [np.cos(angle), np.sin(angle), 0, 0]
    right = [np.sin(angle), -np.cos(angle), 0, 0]
    lens = [[48, 0, 48, 0], [0, 48, 32, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    return np.array(lens) @ np.array([right, [0, 0, -1, 0], ahead, [0, 0, 0, 1]])


transformer = build_transformer(config.pts_bbox_head.transformer)
transformer.init_weights()
cameras = [camera(index * np.pi / 3) for index in range(6)]
meta = {"can_bus": np.full(18, 0.1), "lidar2img": cameras, "img_shape": [(64, 96, 3)] * 6}
maps = [torch.randn(1, 6, 256, 8 >> level, 12 >> level) for level in range(4)]
queries = torch.randn(80, 256)
places = torch.randn(1, 256, 8, 10)
earlier = torch.randn(1, 80, 256)


def encode():
    options = {"bev_pos": places, "prev_bev": earlier.clone(), "img_metas": [meta]}
    return transformer.get_bev_features(maps, queries, 8, 10, **options)


def as_on_cuda(value, shapes, locations, weights):
    """The branch that the layers take on CUDA, which goes through ``mmcv._ext``."""
    pixels = shapes.prod(1)
    function = spatial.MultiScaleDeformableAttnFunction_fp32
    return function.apply(value, shapes, pixels.cumsum(0) - pixels, locations, weights, 64)


def calling(function, module):
    return mock.patch.object(module, "multi_scale_deformable_attn_pytorch", function)


compare("encoder", transformer, encode)
pytorch_form = spatial.multi_scale_deformable_attn_pytorch
reference = [calling(pytorch_form, spatial), calling(pytorch_form, temporal)]
with calling(as_on_cuda, spatial), calling(as_on_cuda, temporal):
    compare("encoder, through mmcv._ext", transformer, encode, *reference)
