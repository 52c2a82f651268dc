from unittest import mock

import DCNv4
from models.flash_intern_image import FlashInternImage
from ops_dcnv3.functions import dcnv3_core_pytorch

from recipes.comparison import compare, image


def pytorch_form(input, packed, *geometry):
    groups, taps = geometry[8], geometry[0] * geometry[1]
    grouped = packed[..., : 3 * groups * taps].unflatten(3, (groups, -1))
    offset, mask = [part.flatten(3) for part in grouped.split([2 * taps, taps], dim=4)]
    return dcnv3_core_pytorch(input, offset, mask, *geometry[:11], remove_center=False)


model, input = FlashInternImage("DCNv4", depths=[4, 4, 18, 4], groups=[4, 8, 16, 32]), image()
reference = mock.patch.object(DCNv4.DCNv4Function, "apply", pytorch_form)
compare("FlashInternImage-T", model, lambda: model(input), reference)
