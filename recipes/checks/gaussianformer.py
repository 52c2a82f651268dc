from unittest import mock

import model  # noqa: F401 - it registers the layers
import torch
from mmengine import MODELS, Config
from model.encoder.gaussian_encoder.ops import DeformableAggregationFunction

from recipes.cameras import feature_maps, projections
from recipes.comparison import compare

config = Config.fromfile("config/nuscenes_gs25600_solid.py")
layer = MODELS.build(config.model.encoder.deformable_model)
maps = feature_maps(layer.embed_dims)
metas = {"projection_mat": projections()[None]}
feature = torch.randn(1, 900, layer.embed_dims)
gaussians = torch.randn(1, 900, 10)


def run():
    """The layer appends its input to its result, which would hide a difference."""
    return layer(feature, gaussians, feature, maps, metas)[..., : layer.embed_dims]


def by_its_pytorch_form(joined, shapes, starts, locations, weights):
    """The layer no longer reaches that form, which wants the points before their projection."""
    points = layer.kps_generator(gaussians, feature)
    samples = layer.feature_sampling(maps, points, metas["projection_mat"])
    by_anchor = weights.unflatten(1, (-1, layer.num_pts)).movedim(2, 4)
    return layer.multi_view_level_fusion(samples, by_anchor)


reference = mock.patch.object(DeformableAggregationFunction, "apply", by_its_pytorch_form)
compare("its aggregation layer", layer, run, reference, offset_layers="learnable_fc")
