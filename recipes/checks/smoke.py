from pathlib import Path

import torch
from PIL import Image
from smoke.config import cfg
from smoke.data import make_data_loader
from smoke.layers.dcn_v2 import DCN
from smoke.modeling.detector import build_detection_model

from recipes.comparison import compare, import_as, require
from recipes.references import for_dcn


def write_kitti(folder):
    """One image, with a car 12 metres ahead."""
    texts = {
        "ImageSets/trainval.txt": "0",
        "label_2/0.txt": "Car 0 0 0 0 0 0 0 1.5 1.6 3.9 1 1.5 12 0.4",
        "calib/0.txt": "P2: 150 0 96 0 0 150 32 0 0 0 1 0",
        "image_2/0.png": "",
    }
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(text)
    pixels = torch.randint(256, (64, 192, 3), dtype=torch.uint8)
    Image.fromarray(pixels.numpy()).save(folder / "image_2/0.png")


import_as("tools/plain_train_net.py")
write_kitti(Path("datasets/kitti/training"))
cfg.merge_from_file("configs/smoke_gn_vector.yaml")
cfg.INPUT.HEIGHT_TRAIN = 64
cfg.INPUT.WIDTH_TRAIN = 192
cfg.INPUT.FLIP_PROB_TRAIN = 0
cfg.INPUT.SHIFT_SCALE_PROB_TRAIN = 0
cfg.SOLVER.IMS_PER_BATCH = 1
cfg.DATALOADER.NUM_WORKERS = 0
cfg.TEST.DETECTIONS_THRESHOLD = 0  # It has not been trained.
model = build_detection_model(cfg)
batch = next(iter(make_data_loader(cfg, is_train=True)))
images, targets = batch["images"], batch["targets"]

compare("DLA-34", model, lambda: model.backbone(images.tensors), for_dcn(DCN))
compare("its losses", model, lambda: model.train()(images, targets), for_dcn(DCN))
with torch.no_grad():
    boxes = model.eval()(images, targets)
require(len(boxes) > 0 and boxes.isfinite().all(), f"it predicts {len(boxes)} boxes")
