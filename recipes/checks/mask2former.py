import json
from pathlib import Path

from detectron2.config import get_cfg
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES
from detectron2.modeling import build_model
from detectron2.projects.deeplab import add_deeplab_config
from mask2former import add_maskformer2_config
from mask2former.modeling.pixel_decoder.ops.functions import ms_deform_attn_func as ops

from recipes.coco import write_coco
from recipes.comparison import compare, image
from recipes.exports import compare_exports
from recipes.references import for_attention
from recipes.scripts import run_script

CONFIG = "configs/coco/instance-segmentation/maskformer2_R50_bs16_50ep.yaml"
OPTIONS = {
    "MODEL.WEIGHTS": "",  # That would be a download.
    "SEED": "0",
    # The rest make it small.
    "SOLVER.MAX_ITER": "20",
    "SOLVER.IMS_PER_BATCH": "2",
    "MODEL.MASK_FORMER.TRAIN_NUM_POINTS": "256",
    "INPUT.IMAGE_SIZE": "96",
    "INPUT.MIN_SCALE": "1.0",
    "INPUT.MAX_SCALE": "1.0",
    "INPUT.MIN_SIZE_TEST": "96",
    "DATALOADER.NUM_WORKERS": "0",
}

config = get_cfg()
add_deeplab_config(config)
add_maskformer2_config(config)
config.merge_from_file(CONFIG)
config.MODEL.DEVICE = "cpu"
model = build_model(config)
input = image()
head = model.sem_seg_head
reference = for_attention(ops.MSDeformAttnFunction, ops.ms_deform_attn_core_pytorch)
compare("backbone and head", model, lambda: head(model.backbone(input)), reference)
compare_exports(model, lambda x: head(model.backbone(x))["pred_masks"], input)

write_coco(Path("datasets/coco"), [category for category in COCO_CATEGORIES if category["isthing"]])
options = [word for option in OPTIONS.items() for word in option]
run = run_script("train_net.py", "--config-file", CONFIG, *options)
training, *_, evaluation = map(json.loads, Path("output/metrics.json").read_text().splitlines())
run.require(
    training["total_loss"] > 0 and evaluation["segm/AP"] > 0,
    f"train_net.py: loss {training['total_loss']:.3g} over {training['iteration'] + 1} steps, "
    f"then mask AP {evaluation['segm/AP']:.3g}",
)
