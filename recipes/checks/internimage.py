from unittest import mock

from models.intern_image import InternImage
from ops_dcnv3.functions import DCNv3Function, dcnv3_core_pytorch

from recipes.comparison import compare, image


def pytorch_form(*arguments):
    return dcnv3_core_pytorch(*arguments[:14], remove_center=False)


model, input = InternImage("DCNv3", depths=[4, 4, 18, 4], groups=[4, 8, 16, 32]), image()
reference = mock.patch.object(DCNv3Function, "apply", pytorch_form)
compare("InternImage-T", model, lambda: model(input), reference)
