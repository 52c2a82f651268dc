from dinov3.eval.segmentation.models.utils import ms_deform_attn as ops

from recipes.comparison import compare
from recipes.references import attention_inputs, for_attention

layer = ops.MSDeformAttn()
inputs = attention_inputs()
reference = for_attention(ops.MSDeformAttnFunction, ops.ms_deform_attn_core_pytorch)
compare("its attention layer", layer, lambda: layer(**inputs), reference)
