import timeit
from unittest import mock

import torch
from mmcv.cnn.bricks.registry import PLUGIN_LAYERS
from projects.mmdet3d_plugin.models.blocks import DeformableFeatureAggregation
from projects.mmdet3d_plugin.ops import feature_maps_format
from torch.nn import functional

from recipes.comparison import compare, report


@PLUGIN_LAYERS.register_module()
class Points(torch.nn.Module):
    num_pts = 13

    def __init__(self, embed_dims):
        super().__init__()
        self.offset = torch.nn.Linear(embed_dims, 3 * self.num_pts)

    def forward(self, anchor, feature):
        return anchor.unsqueeze(2) + self.offset(feature).unflatten(2, (-1, 3))


def camera(turn):
    """The projection of one of six cameras in a ring."""
    angle = torch.tensor(turn * torch.pi / 3)
    ahead = torch.tensor([angle.cos(), angle.sin(), 0, 0])
    right = torch.tensor([angle.sin(), -angle.cos(), 0, 0])
    down = torch.tensor([0.0, 0, -1, 0])
    return torch.stack([0.8 * right + ahead / 2, 2 * down + ahead / 2, ahead, torch.eye(4)[3]])


layer = DeformableFeatureAggregation(kps_generator={"type": "Points"}, use_deformable_func=True)
# The PyTorch form also counts points up to half a pixel outside, so the borders are zero.
maps = [torch.randn(1, 6, 256, (64 >> level) - 2, (176 >> level) - 2) for level in range(4)]
maps = [functional.pad(level, (1, 1, 1, 1)) for level in maps]
joined = feature_maps_format(maps)
cameras = torch.stack([camera(turn) for turn in range(6)])
metas = {"projection_mat": cameras[None]}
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
