from detectron2.config import get_cfg
from detectron2.modeling import build_model
from detectron2.projects.deeplab import add_deeplab_config
from mask2former import add_maskformer2_config
from mask2former.modeling.pixel_decoder.ops.functions import ms_deform_attn_func as ops

from recipes.comparison import compare, image
from recipes.exports import compare_exports
from recipes.references import for_attention

config = get_cfg()
add_deeplab_config(config)
add_maskformer2_config(config)
config.merge_from_file("configs/coco/instance-segmentation/maskformer2_R50_bs16_50ep.yaml")
config.MODEL.DEVICE = "cpu"
model = build_model(config)
input = image()
head = model.sem_seg_head
reference = for_attention(ops.MSDeformAttnFunction, ops.ms_deform_attn_core_pytorch)
compare("backbone and head", model, lambda: head(model.backbone(input)), reference)
compare_exports(model, lambda x: head(model.backbone(x))["pred_masks"], input)
