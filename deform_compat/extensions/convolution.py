"""A convolution as the extensions ask for it: fast, and with no offset gradient at -1.

Given buffers, the output and the gradients of offset and mask overwrite theirs, and those of input,
weight and bias are added to theirs. Scratch buffers and ``im2col_step`` go unused.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from deform_compat.core import arguments
from deform_compat.core.arguments import as_int, as_sizes, check_like, check_rank, check_tensors
from deform_compat.core.torch_state import is_dynamo_tracing, trace_as, untraced, viewable
from deform_compat.dispatch import functions  # noqa: F401 - it defines the dispatcher operators
from deform_compat.dispatch.path import compute, gradients
from deform_compat.dispatch.request import Request, cast, check_limits, make_request
from deform_compat.extensions.adapters import WIDTH_FIRST, WINDOW, WINDOW_3D, Named, Row, window_of
from deform_compat.native import torchvision_op
from deform_compat.operators.conv import CONV, CONV3D, Conv
from deform_compat.operators.conv.call import ConvOptions, ConvTensors
from deform_compat.operators.window import make_window

# A patch that is waiting for torchvision takes effect now, and not in the middle of a capture.
torchvision_op.import_error()


def forward(given: Named) -> Tensor | None:
    request = request_of(given, backward=False)
    if "output" not in given:
        return compute(request)
    output = given["output"]
    if is_dynamo_tracing():  # older releases cannot read the call's output_shape
        check_like("output", output, result := compute(request))
    else:
        check_like("output", output, request.call.input, request.call.output_shape)
        result = compute(request)
    with untraced():
        output.copy_(result)
    trace_as(output, result)  # ONNX cannot express the copy, and the buffer's shape is a constant
    return None


def backward_into_buffers(given: Named) -> None:
    # Where the weight is not passed, its gradient depends on its shape alone.
    stand_in = given.get("grad_weight")
    if "weight" not in given and isinstance(stand_in, Tensor) and torch.is_grad_enabled():
        # Autograd saves it, and the buffer is about to change.
        stand_in = torch.zeros_like(stand_in)
    given = {"weight": stand_in, **given}
    request = request_of(given, backward=True)
    names = [k for k, t in zip(CONV.names, request.call) if f"grad_{k}" in given and t is not None]
    for name in names:
        check_like(f"grad_{name}", given[f"grad_{name}"], given[name])
    for name, gradient in gradients(request, given["grad_output"], names).items():
        buffer = given[f"grad_{name}"]
        if name in ("offset", "mask"):
            _write_flat(buffer, gradient)
        else:
            buffer.add_(gradient.reshape(buffer.shape), alpha=given.get("scale", 1))


def backward_returning(order: str) -> Callable[[Named], list[Tensor]]:
    names = order.split()

    def backward(given: Named) -> list[Tensor]:
        found = gradients(request_of(given, backward=True), given["grad_output"], names)
        return [found[k].to(given[k].dtype).view(given[k].shape) for k in names]

    return backward


def checked_request(
    tensors: Any, window: Sequence[Any], groups: Any, offset_groups: Any, operator: Conv = CONV
) -> Request:
    """The caller states the groups, though the tensors imply them."""
    zero_edge = fast = True
    request = make_request(operator, ConvTensors(*tensors), ConvOptions(*window, zero_edge, fast))
    call = request.call
    if request.epilogue is not None:
        input, _, _, bias, _ = tensors
        check_rank("input", input, f"[batch, channels, {arguments.AXES[operator.rank]}]")
        check_like("bias", bias, call.input)
    with untraced():
        if as_int("group", groups, 1) != call.groups:
            raise RuntimeError(
                f"input has {call.input.shape[1]} channels, expected weight.shape[1] = "
                f"{call.weight.shape[1]} in each of {groups} groups. Check the layer's in_channels."
            )
        if as_int("deformable_group", offset_groups, 1) != call.offset_groups:
            raise RuntimeError(
                f"offset has {call.offset.shape[1]} channels, expected {operator.rank * call.taps} "
                f"for each of {offset_groups} deformable groups. Check the layer that predicts it."
            )
    return request


def request_of(given: Named, backward: bool) -> Request:
    names = [k for k in CONV.names if k in given and (k != "bias" or given.get("with_bias", True))]
    tensors, (kernel, *window) = {name: given[name] for name in names}, window_of(given)
    check_tensors(names, list(tensors.values()))
    for name in [name for name in names if name != "bias"]:
        check_rank(name, tensors[name], f"[batch, channels, {arguments.AXES[len(kernel)]}]")
    with untraced():
        if as_sizes("kernel", kernel, 1, rank=len(kernel)) != tuple(given["weight"].shape[2:]):
            raise RuntimeError(
                f"the kernel's size is given as {kernel}, but the weight's is "
                f"{tuple(given['weight'].shape[2:])}"
            )
    operator = CONV3D if len(kernel) == 3 else CONV
    _check_limits(operator, tensors, window)
    if "with_bias" in given:  # mmcv's modulated convolution, and its copies
        tensors = _flat_if_oversized(tensors, window)
    ordered: Sequence[Any] = [tensors.get(name) for name in CONV.names]
    if backward:  # autocast may have been on in the forward alone
        ordered = cast(CONV, ordered, fast=True)
    groups = given.get("group", 1), given["deformable_group"]
    return checked_request(ordered, window, *groups, operator)


def _check_limits(operator: Conv, tensors: Named, window: Sequence[Any]) -> None:
    zero_edge = fast = True
    ordered = ConvTensors(*[tensors.get(name) for name in CONV.names])
    check_limits(operator, ordered, ConvOptions(*window, zero_edge, fast))


def _flat_if_oversized(tensors: Named, window: Sequence[Any]) -> Named:
    if any(tensors[name].dim() != 4 for name in ("input", "weight", "offset", "mask")):
        return tensors  # validation reports it
    with untraced():
        frame = make_window(tensors["weight"].shape[2:], *window)
        size = frame.output_size(*tensors["input"].shape[2:])
    return {**tensors, **{name: _read_flat(tensors[name], *size) for name in ("offset", "mask")}}


def _read_flat(maps: Tensor, rows: int, columns: int) -> Tensor:
    """DyHead and DBNet pass maps larger than the output, of which each image's start is read."""
    with untraced():
        _, channels, height, width = maps.shape
    if (height, width) == (rows, columns) or not (0 < rows <= height and 0 < columns <= width):
        return maps  # validation reports one that is too small
    start = viewable(maps).flatten(1)[:, : channels * rows * columns]
    return start.reshape(maps.shape[0], channels, rows, columns)


def _write_flat(buffer: Tensor, gradient: Tensor) -> None:
    """The reverse of ``_read_flat``. The rest of a larger buffer keeps its values."""
    if buffer.shape != gradient.shape:
        start, gradient = gradient.flatten(1), buffer.flatten(1).clone()
        gradient[:, : start.shape[1]] = start
    buffer.copy_(gradient.view(buffer.shape))


_V1 = f"{WIDTH_FIRST} group deformable_group"
_V2 = f"{WINDOW} group deformable_group with_bias"
# mmcv's five calls, which other projects have too.
BUFFERED: dict[str, Row] = {
    "deform_conv_forward": (forward, f"input weight offset output columns ones {_V1} im2col_step"),
    "deform_conv_backward_input": (
        backward_into_buffers,
        f"input offset gradOutput gradInput gradOffset weight columns {_V1} im2col_step",
    ),
    "deform_conv_backward_parameters": (
        backward_into_buffers,
        f"input offset gradOutput gradWeight columns ones {_V1} scale? im2col_step?",
    ),
    "modulated_deform_conv_forward": (
        forward,
        f"input weight bias ones offset mask output columns {_V2}",
    ),
    "modulated_deform_conv_backward": (
        backward_into_buffers,
        "input weight bias ones offset mask columns "
        f"grad_input grad_weight grad_bias grad_offset grad_mask grad_output {_V2}",
    ),
}


def returning(window: str, prefix: str = "", mask: str = "") -> dict[str, Row]:
    """The calls of ``DCN`` and ``D3D``, which return their results."""
    tensors = f"input weight bias offset {mask}".strip()
    options = f"{window} group deformable_group im2col_step"
    backward = backward_returning(f"input offset {mask} weight bias")
    return {
        f"{prefix}deform_conv_forward": (forward, f"{tensors} {options}"),
        f"{prefix}deform_conv_backward": (backward, f"{tensors} grad_output {options}"),
    }


D3D = returning(WINDOW_3D)
