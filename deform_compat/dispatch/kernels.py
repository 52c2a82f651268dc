"""Calls a back end under the conditions that the protocol promises it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from deform_compat.core.backend import Backend
from deform_compat.core.calls import Call, ConvCall, Tensors
from deform_compat.core.torch_state import autocast_off, is_autocast_enabled, materialised


def is_empty(call: Call) -> bool:
    """Whether the output has no elements. The shape is slow to build, so it is asked last."""
    maybe = not call.input.numel() or (isinstance(call, ConvCall) and not call.weight.numel())
    return maybe and 0 in call.output_shape


def run_forward(backend: Backend[Any], call: Call, keep: bool) -> tuple[Tensor, Tensor | None]:
    if is_empty(call):
        return call.input.new_empty(call.output_shape), None
    if call.input.is_cpu and not keep and not is_autocast_enabled("cpu"):
        return _fresh(backend.forward(call)), None  # the guard below is felt in a tiny call
    with autocast_off():
        output, kept = backend.forward_keeping(call) if keep else (backend.forward(call), None)
    return _fresh(output), kept


def run_backward(
    backend: Backend[Any], call: Call, grad: Tensor, wanted: Sequence[bool], kept: Tensor | None
) -> Tensors:
    found: Tensors
    if is_empty(call):
        found = tuple(None if t is None else t.new_zeros(t.shape) for t in call.tensors)
    else:
        with autocast_off():
            found = backend.backward(call, materialised(grad), wanted, kept)
    return tuple(
        _fresh(gradient) if want and gradient is not None else None
        for gradient, want in zip(found, wanted)
    )


def _fresh(result: Tensor) -> Tensor:
    """Contiguous, as compiled graphs assume, and no view, which autograd would not let change."""
    result = result.contiguous()
    return result if result._base is None else result.detach()
