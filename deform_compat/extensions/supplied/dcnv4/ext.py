"""``DCNv4.ext``. Upstream's own Python package may be its parent, so no import is relative."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deform_compat.extensions.aggregation import (
    Geometry,
    aggregate,
    aggregate_gradients,
    read_arguments,
    split_offset_mask,
)
from deform_compat.extensions.refusal import refusing, unsupported

flash_deform_attn_forward = refusing("DCNv4's flash_deform_attn_forward")
flash_deform_attn_backward = refusing("DCNv4's flash_deform_attn_backward")


def dcnv4_forward(input: Tensor, offset_mask: Tensor, *arguments: Any) -> Tensor:
    geometry, rest = _read("dcnv4_forward", arguments, ("im2col_step", "remove_center"))
    offset, mask = split_offset_mask(offset_mask, geometry, rest["remove_center"])
    return aggregate(input, offset, mask, geometry, rest["remove_center"])


def dcnv4_backward(input: Tensor, offset_mask: Tensor, *arguments: Any) -> list[Tensor]:
    """The gradients of input and offset_mask, whose padding gets zeros."""
    following = ("im2col_step", "grad_output", "remove_center")
    geometry, rest = _read("dcnv4_backward", arguments, following)
    offset, mask = split_offset_mask(offset_mask, geometry, rest["remove_center"])
    grad_input, *parts = aggregate_gradients(
        input, offset, mask, rest["grad_output"], geometry, rest["remove_center"]
    )
    grouped = [part.unflatten(3, (geometry.group, -1)) for part in parts]
    packed = torch.cat(grouped, dim=4).flatten(3)
    padding = offset_mask.shape[3] - packed.shape[3]
    return [grad_input, torch.nn.functional.pad(packed, (0, padding))]


def _read(
    function: str, arguments: Sequence[Any], following: Sequence[str]
) -> tuple[Geometry, dict[str, Any]]:
    following = (*following, "d_stride", "block_thread", "softmax")
    geometry, rest = read_arguments(function, arguments, following)
    if rest["softmax"]:
        raise unsupported(f"{function} with softmax=True")
    return geometry, rest
