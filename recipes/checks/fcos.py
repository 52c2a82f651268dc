import sys
from unittest import mock

import torch
from fcos_core.config import cfg
from fcos_core.modeling.detector import build_detection_model
from fcos_core.structures import boxlist_ops
from fcos_core.structures.bounding_box import BoxList

from recipes import detection
from recipes.comparison import compare, image, import_as
from recipes.references import modulated_conv

import_as("tools/train_net.py")
cfg.merge_from_file("configs/fcos/fcos_imprv_dcnv2_R_50_FPN_1x.yaml")
cfg.MODEL.FCOS.INFERENCE_TH = 0  # It has not been trained.
model = build_detection_model(cfg)
model.rpn.head.bbox_pred.bias.data += 2  # Its boxes start too small to overlap.
input = image(detection.HEIGHT, detection.WIDTH)
target = BoxList(detection.BOXES, (detection.WIDTH, detection.HEIGHT))
target.add_field("labels", torch.tensor([1, 80]))
layers = sys.modules["fcos_core.layers.dcn.deform_conv_module"]
focal = sys.modules["fcos_core.layers.sigmoid_focal_loss"]
pytorch_form = focal.sigmoid_focal_loss_cpu


def convolution():
    return mock.patch.object(layers, "modulated_deform_conv", modulated_conv)


def focal_loss_by(function):
    return mock.patch.object(focal, "sigmoid_focal_loss_cpu", function)


def by_its_pytorch_form(logits, labels, gamma, alpha):
    return pytorch_form(logits, labels, [gamma], [alpha])


def nms(boxes, scores, labels, threshold):
    return detection.nms(boxes, scores, threshold, last_pixel=1, labels=labels).sort().values


compare("backbone and head", model, lambda: model.rpn.head(model.backbone(input)), convolution())
# FCOS's own branch for a CPU fails, since it indexes a float. So it takes its branch for CUDA.
with focal_loss_by(focal.sigmoid_focal_loss_cuda):
    reference = convolution(), focal_loss_by(by_its_pytorch_form)
    compare("its losses", model, lambda: model.train()(input, [target]), *reference)
detection.compare_nms("prediction", boxlist_ops, "_box_ml_nms", nms, lambda: model.eval()(input))
