"""``DCNv4.functions.dcnv4_func``."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from deform_compat.extensions.aggregation import aggregate, read_arguments, split_offset_mask

_TUNING_ARGUMENTS = 6  # upstream's scripts append launch settings for its CUDA kernel


class DCNv4Function:
    """Not a ``torch.autograd.Function``, which would hide the operator from exporters."""

    @staticmethod
    def apply(input: Tensor, offset_mask: Tensor, *arguments: Any) -> Tensor:
        following = ("im2col_step", "remove_center", *["[ignored]"] * _TUNING_ARGUMENTS)
        geometry, rest = read_arguments("DCNv4Function", arguments, following, _TUNING_ARGUMENTS)
        offset, mask = split_offset_mask(offset_mask, geometry, rest["remove_center"])
        return aggregate(input, offset, mask, geometry, rest["remove_center"])
