"""The ONNX exporter that is built on TorchScript (``dynamo=False``).

All the work is done when it meets torchvision's operator, so that scripted modules and names
imported before the patch are served too.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from deform_compat.core.calls import Call, ConvCall
from deform_compat.core.samples import random_aggregate, random_conv
from deform_compat.dispatch import aggregate_operator
from deform_compat.dispatch.execute import decomposed
from deform_compat.export.onnx_choice import wants_decomposition

_TORCH: Any = torch
# The exporter takes the highest version that fits, so any symbolic of the user's wins over ours.
_VERSION = 0
_OLDEST_OPSET = 11


def attach(registration: Any, undo: ExitStack) -> None:
    registry = registration.registry
    groups = registry._registry

    def detach(name: str) -> None:
        registry.unregister(name, _VERSION)
        if not groups[name]._functions:  # an empty group garbles the exporter's error
            del groups[name]

    symbolics = {"torchvision::deform_conv2d": _conv, "deform_compat::aggregate": _aggregate}
    for name, symbolic in symbolics.items():
        registry.register(name, _VERSION, symbolic, custom=True)
        undo.callback(detach, name)
    aggregate_operator.known_to_legacy_onnx = True
    undo.callback(setattr, aggregate_operator, "known_to_legacy_onnx", False)


def _conv(g: Any, *arguments: Any) -> Any:
    input, weight, offset, mask, bias = arguments[:5]
    call = _example_conv(g, arguments)
    masks = [] if call.mask is None else [mask]
    if wants_decomposition(g.opset):
        return _decompose(g, call, [input, offset, weight, bias, *masks])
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


def _aggregate(g: Any, input: Any, offset: Any, mask: Any, *options: Any) -> Any:
    kernel, stride, padding, dilation, groups, scale, remove_center = (
        _constant("window", option) for option in options
    )
    call = random_aggregate(
        **_small_image(kernel, stride, padding, dilation),
        channels=_size("input", 3, input, next(g.original_node.inputs())),
        groups=groups,
        offset_scale=scale,
        remove_center=bool(remove_center),
        dtype=input.type().dtype(),
        offset_dtype=offset.type().dtype(),
    )
    return _decompose(g, call, [input, offset, mask])


def _small_image(kernel: Any, stride: Any, padding: Any, dilation: Any) -> dict[str, Any]:
    """The window, and an image size that gives it at least two places along each axis."""
    size = [d * k + s for k, s, d in zip(kernel, stride, dilation)]
    return {
        "size": size,
        "kernel": kernel,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
    }


def _example_conv(g: Any, arguments: Sequence[Any]) -> ConvCall:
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
        **_small_image((kh, kw), stride, padding, dilation),
        in_channels=channels,
        out_channels=outputs,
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
        f"ONNX export of a deformable layer needs {name}.shape[{axis}], which it cannot infer. "
        f"Export the module without scripting it, and keep channels out of dynamic_axes."
    )


def _constant(name: str, value: Any) -> Any:
    if value.node().kind() == "prim::ListConstruct":
        return [_constant(name, item) for item in value.node().inputs()]
    if value.node().kind() != "onnx::Constant":
        raise RuntimeError(
            f"ONNX export of a deformable layer needs a constant {name}, but the model computes "
            f"it. Convert it with int()."
        )
    return value.node().t("value").tolist()


def _trace(call: Call) -> Any:
    """The decomposition as a TorchScript graph that remembers no size of the example."""

    def function(*tensors: Tensor) -> Tensor:
        padded = [*tensors, None][: len(call.tensors)]  # a convolution may have no mask
        return decomposed(call._replace(zero_edge=True).with_tensors(padded))

    tensors = tuple(tensor for tensor in call.tensors if tensor is not None)
    graph, _ = _TORCH.jit._get_trace_graph(function, tensors)  # it outlives torch.jit.trace
    _TORCH._C._jit_pass_onnx_preprocess(graph)
    _TORCH._C._jit_pass_prepare_division_for_onnx(graph)
    _TORCH._C._jit_pass_erase_number_types(graph)
    for node in graph.nodes():
        for value in node.outputs():
            value.setDebugName("")  # shape inference goes by name, and these would collide
            if value.isCompleteTensor():
                value.setType(value.type().with_sizes([None] * value.type().dim()))
    return graph


def _decompose(g: Any, call: Call, values: Sequence[Any]) -> Any:
    """Converts a trace in the node's place, as the exporter does with a constant ``if``."""
    if g.opset < _OLDEST_OPSET:
        raise RuntimeError(
            f"{call.operator} needs ONNX opset {_OLDEST_OPSET} or later, got {g.opset}"
        )
    graph = _trace(call)
    env = dict(zip(graph.inputs(), values))
    known = [set(values)] if hasattr(g, "values_in_env") else []
    onnx = _TORCH.onnx.OperatorExportTypes.ONNX
    env = _TORCH._C._jit_pass_onnx_block(graph.block(), g.block, onnx, env, *known, True)
    return env[next(graph.outputs())]
