from rfdetr.models.ops.modules import MSDeformAttn

from recipes.comparison import compare
from recipes.references import attention_inputs

layer = MSDeformAttn()
inputs = attention_inputs()
compare("its attention layer", layer, lambda: layer(**inputs))
