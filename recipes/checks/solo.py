import functools
import sys
from unittest import mock

import numpy as np
import torch
from mmcv import Config
from mmdet.apis import set_random_seed
from mmdet.models import build_detector
from mmdet.ops.nms import nms_cpu

from recipes import detection
from recipes.comparison import compare, image, import_as, require, switched_on
from recipes.references import for_mmdet_1

import_as("tools/train.py")
input = image(detection.HEIGHT, detection.WIDTH)
masks = np.zeros((2, detection.HEIGHT, detection.WIDTH), np.uint8)
for mask, (left, top, right, bottom) in zip(masks, detection.BOXES.int()):
    mask[top:bottom, left:right] = 1


def build(config):
    config.model.pretrained = None  # That would be a download.
    return switched_on(build_detector(config.model, config.train_cfg, config.test_cfg))


def losses():
    set_random_seed(0)
    truth = {"gt_bboxes": [detection.BOXES], "gt_labels": [torch.tensor([1, 80])]}
    found = model.train()(input, [detection.META], gt_masks=[masks], **truth)
    return [value for name, value in found.items() if "loss" in name]


def pooled():
    rois = torch.nn.functional.pad(detection.BOXES, (1, 0))
    return model.bbox_roi_extractor(model.extract_feat(input)[:4], rois)


def predict():
    with torch.no_grad():
        return model.eval()([input], [[detection.META]], return_loss=False)


def nms(boxes, threshold):
    return detection.nms(boxes[:, :4], boxes[:, 4], threshold, last_pixel=1).sort().values


config = Config.fromfile("configs/solov2/solov2_light_512_dcn_r50_fpn_8gpu_3x.py")
config.test_cfg.update(score_thr=0, update_thr=0)  # It has not been trained.
model = build(config)
# Its mask head adds in place to this ReLU's result, which today's autograd refuses.
model.mask_feat_head.convs_all_levels[0].register_forward_hook(lambda *call: call[-1].clone())
focal_loss = mock.patch(
    "mmdet.models.losses.focal_loss._sigmoid_focal_loss",
    functools.partial(detection.focal_loss, first_label=1),
)
compare("SOLOv2", model, lambda: model.forward_dummy(input), for_mmdet_1("mmdet"))
compare("its losses", model, losses, for_mmdet_1("mmdet"), focal_loss)
((found, _labels, _scores),) = predict()
require(found.any(), f"it predicts {len(found)} masks")

config = Config.fromfile("configs/dcn/mask_rcnn_mdconv_c3-c5_r50_fpn_1x.py")
config.train_cfg.rpn_proposal.max_num = 20  # This is for speed.
config.test_cfg.rpn.max_num = 20
config.test_cfg.rcnn.score_thr = 0
model = build(config)
roi_align = mock.patch.object(
    sys.modules["mmdet.ops.roi_align.roi_align"], "roi_align", detection.roi_align
)
compare("Mask R-CNN's pooled features", model, pooled, for_mmdet_1("mmdet"), roi_align)
compare("its losses", model, losses, for_mmdet_1("mmdet"), roi_align)
detection.compare_nms("its prediction", nms_cpu, "nms", nms, predict)
