from unittest import mock

from main import get_args_parser
from models import build_model
from models.ops.functions import ms_deform_attn_func as ops
from util.misc import NestedTensor

from recipes.comparison import compare, image
from recipes.exports import compare_exports
from recipes.references import for_attention

options = get_args_parser()
with mock.patch("models.backbone.is_main_process", return_value=False):  # spares a download
    model, input = build_model(options.parse_args(["--device", "cpu"]))[0], image()
reference = for_attention(ops.MSDeformAttnFunction, ops.ms_deform_attn_core_pytorch)
compare("the whole model", model, lambda: model(list(input)), reference)
# The ONNX exporter loses the copy_ by which the project pads a batch, and with it the input.
compare_exports(model, lambda x: model(NestedTensor(x, x[:, 0] * 0 > 0))["pred_boxes"], input)
