"""The ONNX exporter that is built on TorchScript (``dynamo=False``).

All the work is done when it meets torchvision's operator, so that scripted modules and names
imported before the patch are served too.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from deform_compat.core.calls import ConvCall
from deform_compat.core.samples import random_conv
from deform_compat.dispatch.execute import decomposed
from deform_compat.export.decomposition import CONV_OPERATOR
from deform_compat.export.onnx_choice import wants_decomposition

_TORCH: Any = torch
# The exporter takes the highest version that fits, so any symbolic of the user's wins over ours.
_VERSION = 0
_OLDEST_OPSET = 11


def attach(registration: Any, undo: ExitStack) -> None:
    registry = registration.registry
    groups = registry._registry

    def detach() -> None:
        registry.unregister(CONV_OPERATOR, _VERSION)
        if not groups[CONV_OPERATOR]._functions:  # an empty group garbles the exporter's error
            del groups[CONV_OPERATOR]

    registry.register(CONV_OPERATOR, _VERSION, _symbolic, custom=True)
    undo.callback(detach)


def _symbolic(g: Any, *arguments: Any) -> Any:
    input, weight, offset, mask, bias = arguments[:5]
    call = _example_call(g, arguments)
    masks = [] if call.mask is None else [mask]
    if wants_decomposition(g.opset):
        if g.opset < _OLDEST_OPSET:
            raise RuntimeError(
                f"deform_conv2d needs ONNX opset {_OLDEST_OPSET} or later, got {g.opset}"
            )
        return _convert(g, _trace(call), [input, offset, weight, bias, *masks])
    return g.op(
        "DeformConv",
        *(input, weight, offset, bias, *masks),
        strides_i=call.window.stride,
        pads_i=call.window.padding * 2,
        dilations_i=call.window.dilation,
        kernel_shape_i=call.window.kernel,
        group_i=call.groups,
        offset_group_i=call.offset_groups,
    )


def _example_call(g: Any, arguments: Sequence[Any]) -> ConvCall:
    """A small call with the node's window, channels and dtypes."""
    input, weight, offset = arguments[:3]
    # The exporter's own shape inference, or else what the tracer saw.
    seen = list(g.original_node.inputs())
    outputs, per_group, kh, kw = (_size("weight", axis, weight, seen[1]) for axis in range(4))
    stride, padding, dilation = (
        [_constant(name, value) for value in arguments[first : first + 2]]
        for name, first in (("stride", 5), ("padding", 7), ("dilation", 9))
    )
    channels = _size("input", 1, input, seen[0])
    return random_conv(
        in_channels=channels,
        out_channels=outputs,
        size=(dilation[0] * kh + stride[0], dilation[1] * kw + stride[1]),
        kernel=(kh, kw),
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=channels // per_group,
        offset_groups=_size("offset", 1, offset, seen[2]) // (2 * kh * kw),
        mask=bool(_constant("use_mask", arguments[13])),
        dtype=input.type().dtype() or weight.type().dtype(),
        offset_dtype=offset.type().dtype(),
    )


def _size(name: str, axis: int, *values: Any) -> int:
    for value in values:
        sizes = value.type().varyingSizes()
        if sizes and sizes[axis] is not None:
            return int(sizes[axis])
    raise RuntimeError(
        f"ONNX export of deform_conv2d needs {name}.shape[{axis}], which the exporter could not "
        f"infer. Export the module without scripting it, and keep channels out of dynamic_axes."
    )


def _constant(name: str, value: Any) -> int:
    if value.node().kind() != "onnx::Constant":
        raise RuntimeError(
            f"ONNX export of deform_conv2d needs a constant {name}, but the model computes it. "
            f"Convert it with int()."
        )
    return int(value.node().t("value"))


def _trace(call: ConvCall) -> Any:
    """The decomposition as a TorchScript graph that remembers no size of the example."""

    def function(*tensors: Tensor) -> Tensor:
        return decomposed(call._replace(zero_edge=True).with_tensors([*tensors, None][:5]))

    tensors = tuple(tensor for tensor in call.tensors if tensor is not None)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch.jit.trace.* is deprecated")
        graph = _TORCH.jit.trace(function, tensors, check_trace=False).graph.copy()
    _TORCH._C._jit_pass_onnx_preprocess(graph)
    _TORCH._C._jit_pass_prepare_division_for_onnx(graph)
    _TORCH._C._jit_pass_erase_number_types(graph)
    for node in graph.nodes():
        for value in node.outputs():
            value.setDebugName("")  # shape inference goes by name, and these would collide
            if value.isCompleteTensor():
                value.setType(value.type().with_sizes([None] * value.type().dim()))
    return graph


def _convert(g: Any, graph: Any, values: Sequence[Any]) -> Any:
    """Converts the graph in the node's place, as the exporter does with a constant ``if``."""
    env = dict(zip(graph.inputs(), values))
    known = [set(values)] if hasattr(g, "values_in_env") else []
    onnx = _TORCH.onnx.OperatorExportTypes.ONNX
    env = _TORCH._C._jit_pass_onnx_block(graph.block(), g.block, onnx, env, *known, True)
    return env[next(graph.outputs())]
