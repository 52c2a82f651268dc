from unittest import mock

from groundingdino.models import build_model
from groundingdino.models.GroundingDINO import ms_deform_attn as ops
from groundingdino.util.slconfig import SLConfig

from recipes.comparison import compare, image
from recipes.references import attention_inputs

config = SLConfig.fromfile("groundingdino/config/GroundingDINO_SwinT_OGC.py")
config.num_queries = 20
config.use_checkpoint = False
config.use_transformer_ckpt = False
model = build_model(config)
input = image()


def detect():
    found = model(input, captions=["cat . dog ."])
    return found["pred_boxes"], found["pred_logits"][..., :6]  # The other logits are -inf.


compare("the whole model", model, detect)

layer = ops.MultiScaleDeformableAttention(batch_first=True)
inputs = attention_inputs()


def as_on_cuda(value, shapes, locations, weights):
    """The branch that the layer takes on CUDA, which goes through ``_C``."""
    starts = inputs["input_level_start_index"]
    function = ops.MultiScaleDeformableAttnFunction
    return function.apply(value, shapes, starts, locations, weights, 64)


def run():
    return layer(
        inputs["query"],
        value=inputs["input_flatten"],
        reference_points=inputs["reference_points"],
        spatial_shapes=inputs["input_spatial_shapes"],
    )


name = "multi_scale_deformable_attn_pytorch"
pytorch_form = ops.multi_scale_deformable_attn_pytorch
with mock.patch.object(ops, name, as_on_cuda):
    compare("its function, through _C", layer, run, mock.patch.object(ops, name, pytorch_form))
