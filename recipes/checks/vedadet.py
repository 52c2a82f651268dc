import functools
from unittest import mock

import torch
from vedacore.misc import Config
from vedadet.engines import build_engine
from vedadet.ops.nms import nms_ext

from recipes import detection
from recipes.comparison import compare, image, import_as, switched_on
from recipes.references import for_mmdet_1

NAME = "tinaface/tinaface_r50_fpn_gn_dcn.py"

import_as("tools/trainval.py")
trainer = build_engine(Config.fromfile(f"configs/trainval/{NAME}").train_engine)
model = switched_on(trainer.model)
input = image(detection.HEIGHT, detection.WIDTH)


def losses():
    labels = torch.zeros(2, dtype=torch.long)
    return trainer.forward_impl(input, [detection.META], [labels], [detection.BOXES])["loss"]


def nms(boxes, threshold):
    return detection.nms(boxes[:, :4], boxes[:, 4], threshold, last_pixel=0)


compare("TinaFace", model, lambda: model(input), for_mmdet_1("vedadet"))
focal_loss = mock.patch(
    "vedadet.criteria.losses.focal_loss._sigmoid_focal_loss",
    functools.partial(detection.focal_loss, first_label=0),
)
compare("its loss", model, losses, for_mmdet_1("vedadet"), focal_loss)

config = Config.fromfile(f"configs/infer/{NAME}").infer_engine
config.test_cfg.score_thr = 0  # It has not been trained.
predictor = build_engine(config)
predictor.model = model
detection.compare_nms(
    "prediction", nms_ext, "nms", nms, lambda: predictor.infer([input], [[detection.META]])
)
