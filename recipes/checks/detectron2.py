import sys
from types import ModuleType
from unittest import mock

from recipes.comparison import compare, image
from recipes.references import conv, modulated_conv

# A stand-in for the build of a machine without CUDA, whose functions a CPU tensor never reaches.
sys.modules["detectron2._C"] = ModuleType("detectron2._C")

from detectron2.layers import ModulatedDeformConv  # noqa: E402
from detectron2.modeling.backbone.resnet import DeformBottleneckBlock  # noqa: E402

for modulated in (False, True):
    block = DeformBottleneckBlock(3, 8, bottleneck_channels=4, deform_modulated=modulated)
    their_globals = ModulatedDeformConv.forward.__globals__
    input = image()
    reference = mock.patch.dict(
        their_globals, deform_conv=conv, modulated_deform_conv=modulated_conv
    )
    compare(type(block.conv2).__name__, block, lambda: block(input), reference)  # noqa: B023
