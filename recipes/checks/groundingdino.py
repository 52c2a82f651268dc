from unittest import mock

from groundingdino.models import build_model
from groundingdino.models.GroundingDINO import ms_deform_attn as ops
from groundingdino.util.slconfig import SLConfig

from recipes.comparison import compare, image
from recipes.references import attention_inputs

config = SLConfig.fromfile("groundingdino/config/GroundingDINO_SwinT_OGC.py")
config.num_queries, config.use_checkpoint, config.use_transformer_ckpt = 20, False, False
model, input = build_model(config), image()


def detect():
    found = model(input, captions=["cat . dog ."])
    return found["pred_boxes"], found["pred_logits"][..., :6]  # the rest are -inf


compare("the whole model", model, detect)

layer, inputs = ops.MultiScaleDeformableAttention(batch_first=True), attention_inputs()
query, points, value, shapes, starts = inputs.values()


def as_on_cuda(value, shapes, locations, weights):
    function = ops.MultiScaleDeformableAttnFunction
    return function.apply(value, shapes, starts, locations, weights, 64)


def run():
    return layer(query, value=value, reference_points=points, spatial_shapes=shapes)


name, pytorch_form = "multi_scale_deformable_attn_pytorch", ops.multi_scale_deformable_attn_pytorch
with mock.patch.object(ops, name, as_on_cuda):
    compare("its function, through _C", layer, run, mock.patch.object(ops, name, pytorch_form))
