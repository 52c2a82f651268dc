import json
import math
import re
from pathlib import Path

import torch
from main import get_args_parser
from models import build_model
from models.ops.functions import ms_deform_attn_func as ops
from torchvision.models import ResNet50_Weights, resnet50
from util.misc import NestedTensor

from recipes.coco import write_coco
from recipes.comparison import compare, image
from recipes.exports import compare_exports
from recipes.references import for_attention
from recipes.scripts import TRUSTING, download_path, run_script

# These make the run short. The script has no option for the size of its images.
OPTIONS = ["--epochs=1", "--batch_size=1", "--enc_layers=1", "--dec_layers=2"]

torch.save(resnet50().state_dict(), download_path(ResNet50_Weights.IMAGENET1K_V1.url))
options = get_args_parser().parse_args(["--device", "cpu"])
model, _criterion, _postprocessors = build_model(options)
input = image()
reference = for_attention(ops.MSDeformAttnFunction, ops.ms_deform_attn_core_pytorch)
compare("the whole model", model, lambda: model(list(input)), reference)


def boxes_of(images):
    """It makes the batch itself, since the ONNX exporter loses the project's ``copy_`` into one."""
    no_padding = images[:, 0] * 0 > 0  # It is computed, so that its size follows the input's.
    return model(NestedTensor(images, no_padding))["pred_boxes"]


compare_exports(model, boxes_of, input)


def check_training(ranks):
    """The result is the loss in the evaluation that follows the epoch."""
    folder = Path(f"output_{ranks}")
    run = run_script("main.py", *OPTIONS, f"--output_dir={folder}", ranks=ranks)
    log = json.loads((folder / "log.txt").read_text())
    figures = [log["train_loss"], log["train_grad_norm"], log["test_loss"]]
    precision = log["test_coco_eval_bbox"][0]  # It is -1 if nothing was evaluated.
    run.require(
        all(0 < figure < math.inf for figure in figures) and precision >= 0,
        f"main.py in a world of {ranks}: loss {log['train_loss']:.3g}, "
        f"then {log['test_loss']:.3g} and box AP {precision:.2g} in evaluation",
    )
    return log["test_loss"]


write_coco(Path("data/coco"), [{"id": 1, "name": "square"}], count=2)
expected = check_training(ranks=1)
check_training(ranks=2)

# The checkpoint holds the script's arguments beside the weights.
resuming = ["--eval", "--resume=output_1/checkpoint.pth"]
run = run_script("main.py", *OPTIONS, *resuming, variables=TRUSTING)
(loss,) = map(float, re.findall(r"Averaged stats:.* loss: \S+ \((\S+)\)", run.output))
run.require(
    math.isclose(loss, expected, rel_tol=1e-4),
    f"main.py --eval: loss {loss:.5g}, against {expected:.5g} before the checkpoint was loaded",
)
