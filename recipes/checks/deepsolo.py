from adet.config import get_cfg
from adet.layers import ms_deform_attn as ops
from detectron2.modeling import build_model
from detectron2.structures import ImageList

from recipes.comparison import compare, image
from recipes.references import for_attention

config = get_cfg()
config.merge_from_file("configs/R_50/TotalText/finetune_150k_tt.yaml")
config.MODEL.DEVICE = "cpu"
config.MODEL.TRANSFORMER.NUM_QUERIES = 4
model = build_model(config)
images = ImageList.from_tensors(list(image()))
reference = for_attention(ops._MSDeformAttnFunction, ops.ms_deform_attn_core_pytorch)


def spot():
    found = model.detection_transformer(images)
    return found["pred_logits"], found["pred_text_logits"], found["pred_ctrl_points"]


compare("the whole model", model, spot, reference)
