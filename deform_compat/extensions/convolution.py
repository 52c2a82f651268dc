"""A convolution as the extensions ask for it.

It always takes the quickest back end, whatever ``fast`` says, since there are no bits of
torchvision's to keep. A sample at a coordinate of exactly -1 gives its offset no gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from deform_compat.core.arguments import (
    AXES,
    as_int,
    as_sizes,
    check_like,
    check_rank,
    check_tensors,
)
from deform_compat.core.tensor_kinds import viewable
from deform_compat.core.torch_state import is_dynamo_tracing, overwrite, untraced
from deform_compat.dispatch import functions  # noqa: F401 - It defines the dispatcher operators.
from deform_compat.dispatch.path import compute, gradients
from deform_compat.dispatch.request import Request, cast, check_limits, make_request
from deform_compat.native import torchvision_op
from deform_compat.operators.base import Gradients
from deform_compat.operators.conv import CONV, Conv
from deform_compat.operators.conv.call import ConvCall, ConvOptions, ConvTensors, sides_of
from deform_compat.operators.window import IntOrSizes, Window, make_window

# This imports torchvision. A patch that is waiting for that import then takes effect here, and not
# in the middle of a capture.
torchvision_op.import_error()


class Layer(NamedTuple):
    """What an entry point's caller states. It is checked against the tensors, which imply most."""

    operator: Conv  # CONV or CONV3D.
    window: Window
    groups: int
    offset_groups: int
    has_bias: bool  # Without it, whatever was passed as the bias is ignored.
    has_mask: bool
    allows_larger_maps: bool  # Whether the offset and the mask may be larger than the output.


def forward(tensors: ConvTensors, layer: Layer) -> Tensor:
    return compute(_request(tensors, layer, is_backward=False))


def forward_into_buffer(tensors: ConvTensors, layer: Layer, output: Tensor) -> None:
    """Overwrites ``output``."""
    request = _request(tensors, layer, is_backward=False)
    if is_dynamo_tracing():  # Its older releases cannot read the property ``output_shape``.
        result = compute(request)
        check_like("output", output, result)
    else:
        check_like("output", output, request.call.input, request.call.output_shape)
        result = compute(request)
    overwrite(output, result)


def backward(
    tensors: ConvTensors, layer: Layer, grad_output: Tensor, wanted: Sequence[str]
) -> list[Tensor]:
    """The gradients of the tensors that ``wanted`` names, in its order."""
    found = gradients(_request(tensors, layer, is_backward=True), grad_output, wanted)
    given = _by_name(tensors)
    return [found[name].to(given[name].dtype).view(given[name].shape) for name in wanted]


def backward_into_buffers(
    tensors: ConvTensors, layer: Layer, grad_output: Tensor, buffers: Gradients, scale: float = 1
) -> None:
    """``buffers`` has a buffer for each tensor whose gradient is wanted, under that tensor's name.

    As upstream's kernels do, it overwrites the buffers of the offset and the mask. It adds to the
    others, after a product with ``scale``.
    """
    request = _request(tensors, layer, is_backward=True)
    given = _by_name(tensors)
    for name, buffer in buffers.items():
        check_like(f"grad_{name}", buffer, given[name])
    for name, gradient in gradients(request, grad_output, list(buffers.keys())).items():
        buffer = buffers[name]
        if name in ("offset", "mask"):
            _write_flat(buffer, gradient)
        else:
            buffer.add_(gradient.reshape(buffer.shape), alpha=scale)


def extension_options(stride: IntOrSizes, padding: IntOrSizes, dilation: IntOrSizes) -> ConvOptions:
    return ConvOptions(stride, padding, dilation, zero_edge=True, fast=True)


def checked_request(
    operator: Conv, tensors: ConvTensors, options: ConvOptions, groups: int, offset_groups: int
) -> Request:
    """A request whose tensors have the groups that the caller states."""
    request = make_request(operator, tensors, options)
    call = request.call
    assert isinstance(call, ConvCall)
    if request.epilogue is not None:
        # The public function takes an unbatched input and a bias of any dtype. No extension does.
        check_rank("input", tensors.input, _layout(operator))
        check_like("bias", tensors.bias, call.input)
    with untraced():
        if as_int("group", groups, minimum=1) != call.groups:
            raise RuntimeError(
                f"input has {call.input.shape[1]} channels, expected weight.shape[1] = "
                f"{call.weight.shape[1]} in each of {groups} groups. Check the layer's in_channels."
            )
        if as_int("deformable_group", offset_groups, minimum=1) != call.offset_groups:
            raise RuntimeError(
                f"offset has {call.offset.shape[1]} channels, expected {operator.rank * call.taps} "
                f"for each of {offset_groups} deformable groups. Check the layer that predicts it."
            )
    return request


def _request(tensors: ConvTensors, layer: Layer, is_backward: bool) -> Request:
    if not layer.has_bias:
        tensors = ConvTensors(tensors.input, tensors.offset, tensors.weight, None, tensors.mask)
    _check_tensors(tensors, layer)
    _check_kernel(tensors.weight, layer)
    options = extension_options(layer.window.stride, layer.window.padding, layer.window.dilation)
    check_limits(layer.operator, tensors, options)  # The next two steps may copy a tensor.
    if layer.allows_larger_maps:
        tensors = _cut_to_the_output(tensors, options)
    if is_backward:  # It always casts, since it cannot tell whether its forward had autocast.
        tensors = cast(layer.operator, tensors, fast=True)
    return checked_request(layer.operator, tensors, options, layer.groups, layer.offset_groups)


def _by_name(tensors: ConvTensors) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in zip(CONV.names, tensors) if tensor is not None}


def _layout(operator: Conv) -> str:
    return f"[batch, channels, {AXES[operator.rank]}]"


def _check_tensors(tensors: ConvTensors, layer: Layer) -> None:
    absent = []
    if not layer.has_bias:
        absent.append("bias")
    if not layer.has_mask:
        absent.append("mask")
    check_tensors(CONV.names, tensors, optional=absent)
    for name, tensor in _by_name(tensors).items():
        if name != "bias":
            check_rank(name, tensor, _layout(layer.operator))


def _check_kernel(weight: Tensor, layer: Layer) -> None:
    stated = layer.window.kernel
    with untraced():
        if as_sizes("kernel", stated, minimum=1, rank=layer.operator.rank) != sides_of(weight):
            raise RuntimeError(
                f"the kernel's size is given as {stated}, but the weight's is {sides_of(weight)}"
            )


def _cut_to_the_output(tensors: ConvTensors, options: ConvOptions) -> ConvTensors:
    """DyHead and DBNet pass an offset and a mask that are larger than the output."""
    input, offset, weight, bias, mask = tensors
    with untraced():
        window = make_window(sides_of(weight), options.stride, options.padding, options.dilation)
        rows, columns = window.output_size(*sides_of(input))
    offset = _read_flat(offset, rows, columns)
    if mask is not None:
        mask = _read_flat(mask, rows, columns)
    return ConvTensors(input, offset, weight, bias, mask)


def _read_flat(maps: Tensor, rows: int, columns: int) -> Tensor:
    """Upstream's kernel reads the start of each image's memory as if it had the output's size."""
    with untraced():
        _, channels, height, width = maps.shape
    if (height, width) == (rows, columns):
        return maps
    if not (0 < rows <= height and 0 < columns <= width):
        return maps  # Validation reports maps that are too small.
    start = viewable(maps).flatten(1)[:, : channels * rows * columns]
    return start.reshape(maps.shape[0], channels, rows, columns)


def _write_flat(buffer: Tensor, gradient: Tensor) -> None:
    """The reverse of ``_read_flat``. The rest of a larger buffer keeps its values."""
    if buffer.shape == gradient.shape:
        buffer.copy_(gradient)
        return
    start = gradient.flatten(1)
    whole = buffer.flatten(1).clone()  # A strided buffer has no flat view to write through.
    whole[:, : start.shape[1]] = start
    buffer.copy_(whole.view(buffer.shape))
