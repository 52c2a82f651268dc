from pathlib import Path

import cv2
import numpy as np
import torch
from models.model import create_model
from models.networks import pose_dla_dcn

from recipes.comparison import awakened, compare, image
from recipes.references import for_dcn
from recipes.scripts import download_path, run_script, save_as_from_a_gpu

backbone = pose_dla_dcn.dla34(pretrained=False)
backbone.fc = torch.nn.Conv2d(512, 1000, 1)  # The published file has ImageNet's classifier.
backbone_path = download_path(pose_dla_dcn.get_model_url())
torch.save(backbone.state_dict(), backbone_path)
model = create_model("dla_34", {"hm": 80, "wh": 2, "reg": 2}, 256)
input = image()
compare("DLA-34", awakened(model), lambda: model(input), for_dcn(pose_dla_dcn.DCN))

# An untrained model is too unsure to draw a box, so any box comes from this checkpoint.
model.hm[-1].bias.data[0] = 3
model.wh[-1].bias.data[:] = 8
save_as_from_a_gpu({"epoch": 1, "state_dict": model.state_dict()}, Path("../model.pth"))
# The script loads this one with no map_location.
save_as_from_a_gpu(backbone.state_dict(), backbone_path)
photo = np.random.default_rng(0).integers(256, size=(128, 128, 3), dtype=np.uint8)
cv2.imwrite("../photo.png", photo)
options = ["ctdet", "--demo=photo.png", "--load_model=model.pth", "--input_res=128"]
run = run_script("-m", "recipes.screenless", "demo.py", *options, folder="..")
drawn = (cv2.imread("../ctdet.png") != photo).any(-1).sum()
run.require(drawn > 0, f"demo.py with checkpoints from cuda:0: its boxes cover {drawn} pixels")
