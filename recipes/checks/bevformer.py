import copy
from unittest import mock

import numpy as np
import torch
from mmcv import Config
from mmdet3d.core import LiDARInstance3DBoxes
from mmdet3d.models import build_model
from projects.mmdet3d_plugin.bevformer.modules import decoder
from projects.mmdet3d_plugin.bevformer.modules import spatial_cross_attention as spatial
from projects.mmdet3d_plugin.bevformer.modules import temporal_self_attention as temporal

from recipes.cameras import projections
from recipes.comparison import compare, import_as, require
from recipes.references import for_mmcv

FRAMES = torch.randn(1, 2, 6, 3, 64, 96)
META = {
    "can_bus": np.full(18, 0.1),
    "lidar2img": list(projections(96, 64).numpy()),
    "img_shape": [(64, 96, 3)] * 6,
    "box_type_3d": LiDARInstance3DBoxes,
    "scene_token": "a scene",
    "prev_bev_exists": True,
}
CAR = LiDARInstance3DBoxes(torch.tensor([[10, 2, -1, 4, 2, 1.5, 0.3, 1, 0]]), box_dim=9)


def build(name, **head):
    config = Config.fromfile(f"projects/configs/bevformer/{name}.py").model
    config.pretrained = None  # That would be a download.
    config.pts_bbox_head.update(head)
    model = build_model(config)
    model.pts_bbox_head.init_weights()
    model.grid_mask.prob = 1  # This augmentation calls .cuda(), so chance must not skip it.
    return model


def head_outputs():
    """The second frame attends to the first one's map."""
    earlier = None
    for frame in FRAMES.unbind(1):
        maps = model.extract_feat(frame.clone())
        found = model.pts_bbox_head(maps, [META], earlier)
        earlier = found["bev_embed"].detach().clone()
    return found


def losses():
    return model.train()(
        img=FRAMES.clone(),
        img_metas=[[META, META]],
        gt_bboxes_3d=[CAR],
        gt_labels_3d=[torch.tensor([0])],
    )


def as_on_cuda(value, shapes, locations, weights):
    """The branch that the layers take on CUDA, which goes through ``mmcv._ext``."""
    pixels = shapes.prod(1)
    function = spatial.MultiScaleDeformableAttnFunction_fp32
    return function.apply(value, shapes, pixels.cumsum(0) - pixels, locations, weights, 64)


def calling(function):
    name = "multi_scale_deformable_attn_pytorch"
    return [mock.patch.object(module, name, function) for module in (spatial, temporal, decoder)]


import_as("tools/test.py")
model = build("bevformer_tiny")
compare("bevformer_tiny on two frames", model, head_outputs)
compare("its losses", model, losses)
with torch.no_grad():
    frame = FRAMES[:, 0].clone()
    (found,) = model.eval()(return_loss=False, img=[frame], img_metas=[[copy.deepcopy(META)]])
boxes = found["pts_bbox"]["boxes_3d"].tensor
require(len(boxes) > 0 and boxes.isfinite().all(), f"it predicts {len(boxes)} boxes")

# Its map is cut from 200 x 200, for speed. Its backbone has deformable convolutions.
model = build("bevformer_base", bev_h=8, bev_w=10)
reference = [*for_mmcv(), *calling(spatial.multi_scale_deformable_attn_pytorch)]
in_spatial, in_temporal, in_decoder = calling(as_on_cuda)
with in_spatial, in_temporal, in_decoder:
    compare("bevformer_base, through mmcv._ext", model, head_outputs, *reference)
