import timeit
from unittest import mock

import torch
from mmcv.cnn.bricks.registry import PLUGIN_LAYERS
from projects.mmdet3d_plugin.models.blocks import DeformableFeatureAggregation
from projects.mmdet3d_plugin.ops import feature_maps_format

from recipes.cameras import feature_maps, projections
from recipes.comparison import compare, report


@PLUGIN_LAYERS.register_module()
class Points(torch.nn.Module):
    num_pts = 13

    def __init__(self, embed_dims):
        super().__init__()
        self.offset = torch.nn.Linear(embed_dims, 3 * self.num_pts)

    def forward(self, anchor, feature):
        return anchor.unsqueeze(2) + self.offset(feature).unflatten(2, (-1, 3))


layer = DeformableFeatureAggregation(kps_generator={"type": "Points"}, use_deformable_func=True)
maps = feature_maps(256)
joined = feature_maps_format(maps)
metas = {"projection_mat": projections()[None]}
feature = torch.randn(1, 900, 256)
anchors = torch.randn(1, 900, 3) * torch.tensor([20, 20, 1])


def run():
    """The layer adds its input to its result, which would hide a difference."""
    features = joined if layer.use_deformable_func else maps
    return layer(feature, anchors, feature, features, metas) - feature


pytorch_form = mock.patch.object(layer, "use_deformable_func", False)
compare("its aggregation layer", layer, run, pytorch_form)
with torch.no_grad():
    ours = min(timeit.repeat(run, number=1))
    with pytorch_form:
        theirs = min(timeit.repeat(run, number=1))
report("ok", f"{theirs / ours:.1f} times as fast as its PyTorch form")
