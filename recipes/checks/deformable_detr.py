from unittest import mock

from main import get_args_parser
from models import build_model
from models.ops.functions import ms_deform_attn_func as ops
from util.misc import NestedTensor

from recipes.comparison import compare, image
from recipes.exports import compare_exports
from recipes.references import for_attention

options = get_args_parser().parse_args(["--device", "cpu"])
with mock.patch("models.backbone.is_main_process", return_value=False):  # It spares a download.
    model, _criterion, _postprocessors = build_model(options)
input = image()
reference = for_attention(ops.MSDeformAttnFunction, ops.ms_deform_attn_core_pytorch)
compare("the whole model", model, lambda: model(list(input)), reference)


def boxes_of(images):
    """It makes the batch itself, since the ONNX exporter loses the project's ``copy_`` into one."""
    no_padding = images[:, 0] * 0 > 0  # It is computed, so that its size follows the input's.
    return model(NestedTensor(images, no_padding))["pred_boxes"]


compare_exports(model, boxes_of, input)
