from unittest import mock

from detectron2.layers import ModulatedDeformConv
from detectron2.modeling.backbone.resnet import DeformBottleneckBlock

from recipes.comparison import compare, image
from recipes.references import conv, modulated_conv

for modulated in (False, True):
    block = DeformBottleneckBlock(
        3, 8, bottleneck_channels=4, deform_modulated=modulated, deform_num_groups=2
    )
    their_globals = ModulatedDeformConv.forward.__globals__
    input = image()
    reference = mock.patch.dict(
        their_globals, deform_conv=conv, modulated_deform_conv=modulated_conv
    )
    compare(type(block.conv2).__name__, block, lambda: block(input), reference)  # noqa: B023
