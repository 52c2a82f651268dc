"""``mmcv._ext``: the deformable convolutions, ``nms`` and ``roi_align``.

Results go into the caller's buffers. As in mmcv, the output and the gradients of offset and mask
overwrite theirs, and those of input, weight and bias are added to theirs. ``columns`` and ``ones``
are scratch space and ``im2col_step`` only batches, so they go unused.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor

from deform_compat.core.arguments import check_like, check_rank, check_tensors
from deform_compat.core.torch_state import trace_as, untraced
from deform_compat.dispatch.path import compute, gradients
from deform_compat.extensions.convolution import ConvOptions, backward_request, forward_request
from deform_compat.extensions.detection import nms as nms
from deform_compat.extensions.detection import roi_align_backward as roi_align_backward
from deform_compat.extensions.detection import roi_align_forward as roi_align_forward
from deform_compat.extensions.refusal import refusing
from deform_compat.operators.base import Tensors
from deform_compat.operators.window import make_window


def deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    output: Tensor,
    columns: Tensor,
    ones: Tensor,
    *scalars: Any,
    **named: Any,
) -> None:
    _forward_into(output, (input, offset, weight, None, None), _v1_options(*scalars, **named))


def deform_conv_backward_input(
    input: Tensor,
    offset: Tensor,
    gradOutput: Tensor,
    gradInput: Tensor,
    gradOffset: Tensor,
    weight: Tensor,
    columns: Tensor,
    *scalars: Any,
    **named: Any,
) -> None:
    request = backward_request((input, offset, weight, None, None), _v1_options(*scalars, **named))
    check_like("gradInput", gradInput, input)
    check_like("gradOffset", gradOffset, offset)
    found = gradients(request, gradOutput, ("input", "offset"))
    gradInput.add_(found["input"])
    gradOffset.copy_(found["offset"])


def deform_conv_backward_parameters(
    input: Tensor,
    offset: Tensor,
    gradOutput: Tensor,
    gradWeight: Tensor,
    columns: Tensor,
    ones: Tensor,
    *scalars: Any,
    **named: Any,
) -> None:
    """``scale``, which multiplies the gradient, comes before ``im2col_step``."""
    if len(scalars) > 10:
        scale, scalars = scalars[10], scalars[:10] + scalars[11:]
    else:
        scale = named.pop("scale", 1.0)
    # The weight is not passed, and its gradient depends on its shape alone.
    request = backward_request(
        (input, offset, gradWeight, None, None), _v1_options(*scalars, **named)
    )
    gradWeight.add_(gradients(request, gradOutput, ("weight",))["weight"], alpha=scale)


def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    *scalars: Any,
    **named: Any,
) -> None:
    options, with_bias = _v2_options(*scalars, **named)
    offset, mask = _read_flat(input, offset, mask, options)
    _forward_into(output, (input, offset, weight, bias if with_bias else None, mask), options)


def modulated_deform_conv_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    columns: Tensor,
    grad_input: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_offset: Tensor,
    grad_mask: Tensor,
    grad_output: Tensor,
    *scalars: Any,
    **named: Any,
) -> None:
    options, with_bias = _v2_options(*scalars, **named)
    read_offset, read_mask = _read_flat(input, offset, mask, options)
    tensors = (input, read_offset, weight, bias if with_bias else None, read_mask)
    request = backward_request(tensors, options)
    added = {"input": (grad_input, input), "weight": (grad_weight, weight)}
    if with_bias:
        added["bias"] = (grad_bias, bias)
    overwritten = {"offset": (grad_offset, offset), "mask": (grad_mask, mask)}
    buffers = {**added, **overwritten}
    for name, (buffer, tensor) in buffers.items():
        check_like(f"grad_{name}", buffer, tensor)
    found = gradients(request, grad_output, buffers)
    for name, (buffer, _) in added.items():
        buffer.add_(found[name].reshape(buffer.shape))
    for name, (buffer, _) in overwritten.items():
        _write_flat(buffer, found[name])


def get_compiler_version() -> str:
    return "none (deform_compat supplies mmcv._ext)"


def get_compiling_cuda_version() -> str:
    return "not available"


def __getattr__(name: str) -> Callable[..., NoReturn]:
    """mmcv asserts at import that all of its operators exist, and each release has more."""
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return refusing(f"mmcv's operator {name}")


def _v1_options(
    kW: int,
    kH: int,
    dW: int,
    dH: int,
    padW: int,
    padH: int,
    dilationW: int,
    dilationH: int,
    group: int,
    deformable_group: int,
    im2col_step: int,
) -> ConvOptions:
    dilation = (dilationH, dilationW)
    return ConvOptions((kH, kW), (dH, dW), (padH, padW), dilation, group, deformable_group)


def _v2_options(
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    deformable_group: int,
    with_bias: bool,
) -> tuple[ConvOptions, bool]:
    window = (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    return ConvOptions(*window, group, deformable_group), with_bias


def _forward_into(output: Tensor, tensors: Tensors, options: ConvOptions) -> None:
    request = forward_request(tensors, options)
    check_like("output", output, request.call.input, request.call.output_shape)
    result = compute(request)
    with untraced():
        output.copy_(result)
    trace_as(output, result)  # ONNX cannot express the copy, and the buffer's shape is a constant


def _read_flat(
    input: Tensor, offset: Tensor, mask: Tensor, options: ConvOptions
) -> tuple[Tensor, Tensor]:
    """DyHead passes maps larger than the output. mmcv reads the start of each image's memory."""
    names, tensors = ("input", "offset", "mask"), (input, offset, mask)
    check_tensors(names, tensors)
    for name, tensor in zip(names, tensors):
        check_rank(name, tensor, "[batch, channels, height, width]")
    with untraced():
        window = make_window(options.kernel, options.stride, options.padding, options.dilation)
        size = window.output_size(input.shape[2], input.shape[3])
    return _start_of(offset, *size), _start_of(mask, *size)


def _start_of(maps: Tensor, rows: int, columns: int) -> Tensor:
    with untraced():
        _, channels, height, width = maps.shape
    if (height, width) == (rows, columns) or not (0 < rows <= height and 0 < columns <= width):
        return maps  # validation reports one that is too small
    start = maps.flatten(1)[:, : channels * rows * columns]
    return start.reshape(maps.shape[0], channels, rows, columns)


def _write_flat(buffer: Tensor, gradient: Tensor) -> None:
    """The reverse of ``_read_flat``. The rest of a larger buffer keeps its values."""
    if buffer.shape != gradient.shape:
        start, gradient = gradient.flatten(1), buffer.flatten(1).clone()
        gradient[:, : start.shape[1]] = start
    buffer.copy_(gradient.view(buffer.shape))
