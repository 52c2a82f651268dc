"""``deform_aggregate`` as an operator of our own, so that ``torch.compile`` reaches the back ends.

Inductor's disk cache outlives this process, and knows the operators by name alone. So nothing that
is traced here reads a setting, and a change to a schema, a shape or the backward needs a new name.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from deform_compat.core.calls import AggregateCall, Tensors
from deform_compat.core.torch_state import (
    hidden_from_dynamo,
    is_compiling,
    is_exporting,
    is_plain_eager,
    is_tracing,
    tracing_suspended,
)
from deform_compat.core.validation import aggregate_call, make_window
from deform_compat.dispatch.execute import decomposed, execute, execute_backward, needs_grad

_TORCH: Any = torch
_ARGUMENTS = (
    "Tensor input, Tensor offset, Tensor mask, int[] kernel_size, int[] stride, int[] padding, "
    "int[] dilation, int groups, float offset_scale, bool remove_center"
)
_library = _TORCH.library.Library("deform_compat", "FRAGMENT")
_library.define(f"aggregate({_ARGUMENTS}) -> Tensor")
_library.define(f"aggregate_backward(Tensor grad, bool[] wanted, {_ARGUMENTS}) -> Tensor[]")
FORWARD = _TORCH.ops.deform_compat.aggregate.default
_BACKWARD = _TORCH.ops.deform_compat.aggregate_backward.default

# Whether the legacy ONNX exporter has been taught the operator. It is then given that, because
# its optimiser crashes on the decomposition inside an autograd function such as InternImage's.
known_to_legacy_onnx = False


def captured(call: AggregateCall) -> Tensor:
    """The operator where it cannot end up in a saved file, and plain ATen elsewhere."""
    if is_tracing():
        stays_here = known_to_legacy_onnx and torch.onnx.is_in_onnx_export()
    else:
        stays_here = is_compiling() and not is_exporting()
    function = FORWARD if stays_here else decomposition
    options = (*call.window, call.groups, call.offset_scale, call.remove_center)
    output: Tensor = function(call.input, call.offset, call.mask, *options)
    return output


# Old versions of Dynamo cannot trace it. A strict export's later passes do.
@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator, misc]
def decomposition(*arguments: Any) -> Tensor:
    with tracing_suspended() if is_tracing() else nullcontext():
        call = _call_from(arguments, sizes=False)
    return decomposed(call)


def _call_from(arguments: Sequence[Any], sizes: bool = True) -> AggregateCall:
    """The operator's arguments, validated. Sizes could not be checked while it was captured."""
    input, offset, mask, kernel, stride, padding, dilation, groups, scale, remove_center = arguments
    window = make_window((kernel[0], kernel[1]), stride, padding, dilation)
    return aggregate_call(input, offset, mask, window, groups, scale, remove_center, sizes)


def _forward(*arguments: Any) -> Tensor:
    with torch.no_grad():
        return execute(_call_from(arguments))


def _backward(grad: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    gradients = execute_backward(_call_from(arguments), grad, wanted)
    return [gradient for gradient in gradients if gradient is not None]


def _forward_shape(input: Tensor, offset: Tensor, *_: Any) -> Tensor:
    return input.new_empty((input.shape[0], offset.shape[1], offset.shape[2], input.shape[3]))


def _backward_shapes(grad: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, want in zip(arguments, wanted) if want]


def _autograd(*arguments: Any) -> Any:
    if is_plain_eager(arguments[:3]):  # a graph that runs uncompiled keeps double backward
        return execute(_call_from(arguments)._replace(training=needs_grad(arguments[:3])))
    return _Recorded.apply(arguments[3:], *arguments[:3])


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: tuple[Any, ...], *tensors: Tensor) -> Any:
        ctx.options = options
        ctx.save_for_backward(*tensors)
        with _TORCH._C._AutoDispatchBelowAutograd():
            return FORWARD(*tensors, *options)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensors:
        wanted = ctx.needs_input_grad[1:]
        found = iter(_BACKWARD(grad, wanted, *ctx.saved_tensors, *ctx.options))
        return (None, *(next(found) if want else None for want in wanted))


# Dynamo must not trace a kernel that runs between two of its graphs.
_library.impl("aggregate", hidden_from_dynamo(_autograd), "Autograd")
_library.impl("aggregate", hidden_from_dynamo(_forward), "CompositeExplicitAutograd")
_library.impl("aggregate", _forward_shape, "Meta")
_library.impl("aggregate_backward", hidden_from_dynamo(_backward), "CompositeExplicitAutograd")
_library.impl("aggregate_backward", _backward_shapes, "Meta")
