from unittest import mock

from models.intern_image import InternImage
from ops_dcnv3.functions import DCNv3Function, dcnv3_core_pytorch

from recipes.comparison import compare, image

UP_TO_OFFSET_SCALE = 14  # Three tensors, the window's eight numbers, and three more.


def pytorch_form(*arguments):
    """It drops ``im2col_step`` and what follows, which the PyTorch form does not take."""
    return dcnv3_core_pytorch(*arguments[:UP_TO_OFFSET_SCALE], remove_center=False)


model = InternImage("DCNv3", depths=[4, 4, 18, 4], groups=[4, 8, 16, 32])
input = image()
reference = mock.patch.object(DCNv3Function, "apply", pytorch_form)
compare("InternImage-T", model, lambda: model(input), reference)
