import math
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from basicsr.archs.basicvsrpp_arch import BasicVSRPlusPlus
from basicsr.archs.edvr_arch import EDVR
from basicsr.ops.dcn import DeformConvPack, ModulatedDeformConvPack

import deform_compat
from recipes import reds
from recipes.comparison import compare, image, require
from recipes.references import conv, modulated_conv
from recipes.scripts import assignments, run_script

CONFIG = "options/train/EDVR/train_EDVR_M_x4_SR_REDS.yml"
STEPS = 4
OPTIONS = {
    "datasets:train:prefetch_mode": "cuda",
    "datasets:train:pin_memory": True,  # That prefetcher demands it.
    "path:pretrain_network_g": None,  # That would be a download.
    "train:tsa_iter": 2,  # Until this step, the deformable layers are frozen.
    "logger:print_freq": 1,
    # The rest make it small. The script takes each clip for training to have 100 frames.
    "datasets:train:meta_info_file": reds.write_clip(Path("datasets/REDS"), "001", frames=100),
    "datasets:val:meta_info_file": reds.write_clip(Path("datasets/REDS"), "000", frames=5),
    "datasets:train:gt_size": reds.SIZE,
    "datasets:train:batch_size_per_gpu": 1,
    "datasets:train:num_worker_per_gpu": 0,
    "train:total_iter": STEPS,
}
BASICVSR = """
import torch
from basicsr.archs.basicvsrpp_arch import BasicVSRPlusPlus

model = BasicVSRPlusPlus(mid_channels=16, num_blocks=1).cuda()
assert model(torch.rand(1, 2, 3, 64, 64).cuda()).isfinite().all()
print("alignment layers:", len(model.deform_align))
"""

model = EDVR()
frames = torch.rand(1, 5, 3, 16, 24)
compare("EDVR-M", model, lambda: model(frames))

layers = torch.nn.Sequential(DeformConvPack(3, 4, 3, padding=1), ModulatedDeformConvPack(4, 4, 3))
input = image()
their_globals = DeformConvPack.forward.__globals__
reference = mock.patch.dict(their_globals, deform_conv=conv, modulated_deform_conv=modulated_conv)
compare("DeformConvPack and ModulatedDeformConvPack", layers, lambda: layers(input), reference)

run = run_script("basicsr/train.py", "-opt", CONFIG, "--force_yml", *assignments(OPTIONS))
losses = [float(loss) for loss in re.findall(r"l_pix: (\S+)", run.output)]
psnr = float(re.findall(r"# psnr: (\S+)", run.output)[-1])
run.require(
    len(losses) == STEPS and losses[-1] < losses[0] and 0 < psnr < math.inf,
    f"train.py for EDVR-M: loss {losses[0]:.3g} to {losses[-1]:.3g} in {len(losses)} steps, "
    f"then PSNR {psnr:.3g}",
)

run = run_script("-c", BASICVSR)
(count,) = re.findall(r"alignment layers: (\d+)", run.output)
run.require(count == "4", f"BasicVSR++ with cuda_as: {count} alignment layers")
with pytest.warns(UserWarning, match="Alignment is skipped"):
    model = BasicVSRPlusPlus(mid_channels=16, num_blocks=1)
before = sum(deform_compat.stats().values())
model(torch.rand(1, 2, 3, 64, 64))
calls = sum(deform_compat.stats().values()) - before
count = len(model.deform_align)
require(count == calls == 0, f"BasicVSR++ without it: {count} alignment layers; calls {calls}")
