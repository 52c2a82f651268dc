from unittest import mock

import DCNv4
from models.flash_intern_image import FlashInternImage
from ops_dcnv3.functions import dcnv3_core_pytorch

from recipes.comparison import compare, image


def pytorch_form(
    input,
    packed,
    kernel_h,
    kernel_w,
    stride_h,
    stride_w,
    pad_h,
    pad_w,
    dilation_h,
    dilation_w,
    groups,
    group_channels,
    offset_scale,
    *ignored,
):
    """DCNv4 has no PyTorch form, so this unpacks the offset and the mask for DCNv3's."""
    taps = kernel_h * kernel_w
    by_group = packed[..., : 3 * groups * taps].unflatten(3, (groups, -1))
    offset, mask = [part.flatten(3) for part in by_group.split([2 * taps, taps], dim=4)]
    window = (kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w)
    return dcnv3_core_pytorch(
        input, offset, mask, *window, groups, group_channels, offset_scale, remove_center=False
    )


model = FlashInternImage("DCNv4", depths=[4, 4, 18, 4], groups=[4, 8, 16, 32])
input = image()
reference = mock.patch.object(DCNv4.DCNv4Function, "apply", pytorch_form)
compare("FlashInternImage-T", model, lambda: model(input), reference)
