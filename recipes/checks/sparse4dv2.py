from unittest import mock

import torch
from mmcv import Config
from mmcv.cnn.bricks.transformer import build_attention
from projects.mmdet3d_plugin.ops import DeformableAggregationFunction

from recipes.cameras import feature_maps, projections
from recipes.comparison import compare

config = Config.fromfile("projects/configs/sparse4dv2_r50_HInf_256x704.py")
layer = build_attention(config.model.head.deformable_model)
maps = feature_maps(256)
joined = DeformableAggregationFunction.feature_maps_format(maps)
metas = {"projection_mat": projections()[None]}
feature = torch.randn(1, 900, 256)
anchors = torch.randn(1, 900, 11)
anchors[..., :2] *= 20


def run():
    """The layer appends its input to its result, which would hide a difference."""
    features = joined if layer.use_deformable_func else maps
    return layer(feature, anchors, feature, features, metas)[..., :256]


pytorch_form = mock.patch.object(layer, "use_deformable_func", False)
compare("its aggregation layer", layer, run, pytorch_form, offset_layers="learnable_fc")
