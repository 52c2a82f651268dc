"""torchvision's float16 is too inaccurate for the reference, so it is held to stock's results."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from deform_compat.core.backend import Backend
from deform_compat.core.calls import Call, ConvCall, Tensors, tensor_names
from deform_compat.core.comparison import Difference, relative_error
from deform_compat.core.positions import on_lower_edge
from deform_compat.core.torch_state import dispatch_key
from deform_compat.native import stock

FLOAT16_ADVICE = "torchvision's float16 loses accuracy as images grow. Use fast=True to avoid it."
INACCURACY = f"native float16 is compared with stock only. {FLOAT16_ADVICE}"
_ATOMIC_ROUNDING = 3e-2  # off a CPU, stock adds float16 gradients in no fixed order


def is_stock_float16(backend: Backend[Any], call: Call) -> bool:
    return backend.name == "native" and call.input.dtype == torch.float16


def compare_with_stock(
    call: ConvCall, output: Tensor | None, grad: Tensor | None, gradients: Tensors
) -> list[Difference]:
    """The offsets must be finite: torchvision's kernels get them as they are."""
    key, arguments = dispatch_key(call.input.device.type), stock.operator_arguments(call)
    differences = []
    if output is not None:
        error = relative_error(output, stock.run(stock.FORWARD, key, *arguments))
        differences.append(Difference("output", error, 0.0))
    if grad is None:
        return differences
    input, weight, offset, mask, bias = stock.run(stock.BACKWARD, key, grad, *arguments)
    if call.zero_edge:
        offset = offset.masked_fill(on_lower_edge(call), 0)
    allowed = 0.0 if key == "CPU" else _ATOMIC_ROUNDING
    return differences + [
        Difference(f"grad_{name}", relative_error(actual, expected), allowed)
        for name, actual, expected in zip(
            tensor_names(call), gradients, (input, offset, weight, bias, mask)
        )
        if actual is not None and getattr(call, name) is not None
    ]
