"""``deform_aggregate`` as DCNv3 and DCNv4 ask for it. DCNv4 has one tensor for offset and mask."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from deform_compat.core.arguments import as_int, as_sizes, check_rank, check_tensors
from deform_compat.core.torch_state import untraced
from deform_compat.dispatch.functions import deform_aggregate
from deform_compat.dispatch.gradient_layout import laid_out
from deform_compat.dispatch.path import gradients
from deform_compat.dispatch.request import cast, check_limits, make_request
from deform_compat.extensions.adapters import WINDOW, Named, Row, window_of
from deform_compat.extensions.softmax import logit_gradient, softmax
from deform_compat.operators.aggregate import AGGREGATE
from deform_compat.operators.aggregate.call import AggregateOptions, AggregateTensors

GEOMETRY = f"{WINDOW} group group_channels offset_scale"


def forward(given: Named) -> Tensor:
    tensors, options = _read(given)
    return deform_aggregate(*tensors, **dict(zip(AGGREGATE.option_names, options)))


def backward(given: Named) -> list[Tensor]:
    """The gradients of the tensors that were given. DCNv4's padding gets zeros."""
    tensors, options = _read(given)
    check_tensors(AGGREGATE.names, tensors)
    # Autocast may have been on in the forward alone.
    request = make_request(AGGREGATE, cast(AGGREGATE, tensors, fast=True), options)
    found = gradients(request, given["grad_output"], AGGREGATE.names)
    if "offset_mask" not in given:
        return [_like(found[name], given[name]) for name in AGGREGATE.names]
    _, _, weights = tensors
    by_group = (given["group"], -1)
    offset, mask = (found[name].unflatten(3, by_group) for name in ("offset", "mask"))
    if given.get("softmax"):
        mask = logit_gradient(weights.unflatten(3, by_group), mask)
    packed = torch.cat([offset.to(mask.dtype), mask], 4).flatten(3)
    packed = torch.nn.functional.pad(packed, (0, given["offset_mask"].shape[3] - packed.shape[3]))
    return [_like(found["input"], given["input"]), _like(packed, given["offset_mask"])]


def _like(gradient: Tensor, tensor: Tensor) -> Tensor:
    return laid_out(gradient.reshape(tensor.shape).to(tensor.dtype), tensor, pixel_axes=2)


def _read(given: Named) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    window, center, input = window_of(given), given.get("remove_center", False), given["input"]
    with untraced():
        groups = as_int("group", given["group"], 1)
        if not isinstance(input, Proxy):  # torch.fx knows no shapes
            _check_channels(input, groups, as_int("group_channels", given["group_channels"], 0))
    options = AggregateOptions(*window, groups, given["offset_scale"], center)
    if not isinstance(input, Proxy):
        check_limits(AGGREGATE, AggregateTensors(input, input, input), options)
    if "offset_mask" in given:
        kernel, *_ = window
        height, width = as_sizes("kernel", kernel, 1)
        offset, mask = _unpack(given["offset_mask"], groups, height * width - (1 if center else 0))
        mask = (softmax(mask) if given.get("softmax") else mask).flatten(3)
    else:
        offset, mask = _flat(given["offset"]), _flat(given["mask"])
    return AggregateTensors(input, offset, mask), options


def _flat(tensor: Any) -> Any:
    """Upstream reads memory, so groups, taps and (x, y) may each have an axis."""
    return tensor.flatten(3) if isinstance(tensor, Tensor) and tensor.dim() > 4 else tensor


def _check_channels(input: Tensor, groups: int, group_channels: int) -> None:
    check_tensors(("input",), (input,))
    check_rank("input", input, "[batch, height, width, channels]")
    if input.shape[3] != groups * group_channels:
        raise RuntimeError(
            f"input has {input.shape[3]} channels, expected group * group_channels = {groups} "
            f"* {group_channels}. Channels come last: [batch, height, width, channels]."
        )


def _unpack(packed: Tensor, groups: int, taps: int) -> tuple[Tensor, Tensor]:
    """Each group's offsets come before its masks, and the end is padded to a multiple of 8."""
    used = groups * taps * 3
    if not isinstance(packed, Proxy):
        check_tensors(("offset_mask",), (packed,))
        check_rank("offset_mask", packed, "[batch, height, width, groups * taps * 3 + padding]")
        with untraced():
            channels = packed.shape[3]
        if channels < used or (channels > used and channels % 8):
            raise RuntimeError(
                f"offset_mask has {channels} channels, expected {used} (3 for each of {taps} taps "
                f"in {groups} groups) padded to a multiple of 8. Check the kernel size, group and "
                f"remove_center."
            )
    shape = (packed.shape[0], packed.shape[1], packed.shape[2], groups, 3 * taps)
    grouped = packed[..., :used].reshape(shape)
    return grouped[..., : 2 * taps].flatten(3), grouped[..., 2 * taps :]


_V3 = f"input offset mask {GEOMETRY}"
V3_FORWARD: Row = (forward, f"{_V3} im2col_step remove_center?")
V3_BACKWARD: Row = (backward, f"{_V3} grad_output im2col_step remove_center?")
