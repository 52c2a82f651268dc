"""``deform_aggregate`` as DCNv3 and DCNv4 ask for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Proxy

from deform_compat.core.arguments import as_int, as_pair, check_rank, check_tensors
from deform_compat.core.torch_state import untraced
from deform_compat.dispatch.autocast import cast
from deform_compat.dispatch.functions import deform_aggregate
from deform_compat.dispatch.path import gradients
from deform_compat.dispatch.request import make_request
from deform_compat.operators.aggregate import AGGREGATE


class Geometry(NamedTuple):
    """The scalars that follow the tensors in every DCNv3 and DCNv4 function. Unchecked."""

    kernel_h: Any
    kernel_w: Any
    stride_h: Any
    stride_w: Any
    pad_h: Any
    pad_w: Any
    dilation_h: Any
    dilation_w: Any
    group: Any
    group_channels: Any
    offset_scale: Any


def read_arguments(
    function: str, arguments: Sequence[Any], following: Sequence[str], optional: int = 0
) -> tuple[Geometry, dict[str, Any]]:
    """The geometry, and by name the arguments after it, of which the last few may be left out."""
    count = len(Geometry._fields)
    if not len(following) - optional <= len(arguments) - count <= len(following):
        raise TypeError(
            f"{function} got {len(arguments)} arguments after its tensors, expected "
            f"{', '.join((*Geometry._fields, *following))}"
        )
    return Geometry(*arguments[:count]), dict(zip(following, arguments[count:]))


def aggregate(
    input: Tensor, offset: Tensor, mask: Tensor, geometry: Geometry, remove_center: Any
) -> Tensor:
    _check_channels(input, geometry)
    return deform_aggregate(
        input,
        offset,
        mask,
        kernel_size=(geometry.kernel_h, geometry.kernel_w),
        stride=(geometry.stride_h, geometry.stride_w),
        padding=(geometry.pad_h, geometry.pad_w),
        dilation=(geometry.dilation_h, geometry.dilation_w),
        groups=geometry.group,
        offset_scale=geometry.offset_scale,
        remove_center=remove_center,
    )


def aggregate_gradients(
    input: Tensor, offset: Tensor, mask: Tensor, grad: Any, geometry: Geometry, remove_center: Any
) -> list[Tensor]:
    """It always casts as autocast does, since that may have been on in the forward alone."""
    tensors = {"input": input, "offset": offset, "mask": mask}
    check_tensors(list(tensors), list(tensors.values()))
    _check_channels(input, geometry)
    kh, kw, sh, sw, ph, pw, dh, dw, groups, _, offset_scale = geometry
    options = ((kh, kw), (sh, sw), (ph, pw), (dh, dw), groups, offset_scale, remove_center)
    request = make_request(AGGREGATE, cast(AGGREGATE, (input, offset, mask), fast=True), options)
    found = gradients(request, grad, tensors)
    return [found[name].to(tensor.dtype) for name, tensor in tensors.items()]


def split_offset_mask(
    offset_mask: Tensor, geometry: Geometry, remove_center: Any
) -> tuple[Tensor, Tensor]:
    """DCNv4 packs each group's offsets and then its masks, and pads the end to a multiple of 8."""
    groups = as_int("group", geometry.group, 1)
    kernel_h, kernel_w = as_pair("kernel", (geometry.kernel_h, geometry.kernel_w), 1)
    taps = kernel_h * kernel_w - (1 if remove_center else 0)
    _check_packed(offset_mask, groups, taps)
    shape = (offset_mask.shape[0], offset_mask.shape[1], offset_mask.shape[2], groups, 3 * taps)
    grouped = offset_mask[..., : groups * 3 * taps].reshape(shape)
    return grouped[..., : 2 * taps].flatten(3), grouped[..., 2 * taps :].flatten(3)


def _check_packed(offset_mask: Tensor, groups: int, taps: int) -> None:
    if isinstance(offset_mask, Proxy):  # torch.fx knows no shapes
        return
    check_tensors(("offset_mask",), (offset_mask,))
    check_rank("offset_mask", offset_mask, "[batch, height, width, groups * taps * 3, padded]")
    with untraced():
        channels, used = offset_mask.shape[3], groups * taps * 3
    if channels < used or (channels > used and channels % 8):
        raise RuntimeError(
            f"offset_mask has {channels} channels, expected {used} (3 for each of {taps} taps in "
            f"{groups} groups) padded to a multiple of 8. Check the kernel size, group and "
            f"remove_center."
        )


def _check_channels(input: Tensor, geometry: Geometry) -> None:
    if isinstance(input, Proxy):
        return
    check_tensors(("input",), (input,))
    check_rank("input", input, "[batch, height, width, channels]")
    with untraced():
        groups = as_int("group", geometry.group, 1)
        group_channels = as_int("group_channels", geometry.group_channels, 0)
        if input.shape[3] != groups * group_channels:
            raise RuntimeError(
                f"input has {input.shape[3]} channels, expected group * group_channels = {groups} "
                f"* {group_channels}. Channels come last: [batch, height, width, channels]."
            )
