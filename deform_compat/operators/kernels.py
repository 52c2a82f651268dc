"""Calls a back end under the conditions that ``Backend`` promises it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from deform_compat.core.arguments import check_memory
from deform_compat.core.torch_state import autocast_off, is_autocast_enabled, is_profiling
from deform_compat.operators.backend import Backend
from deform_compat.operators.base import Call, Tensors


def is_empty(call: Call) -> bool:
    """Whether the output has no elements. The shape is slow to build, so it is asked last."""
    return 0 in [t.numel() for t in call.tensors if t is not None] and 0 in call.output_shape


def run_forward(backend: Backend[Any], call: Call, keep: bool) -> tuple[Tensor, Tensor | None]:
    if is_empty(call):
        return call[0].new_empty(call.output_shape), None
    if call[0].is_cpu and not (keep or is_autocast_enabled("cpu") or is_profiling()):
        return _fresh(backend.forward(call)), None  # the guards below are felt in a tiny call
    with autocast_off(), _profiled(call, ""):
        output, kept = backend.forward_keeping(call) if keep else (backend.forward(call), None)
    return _fresh(output), kept


def run_backward(
    backend: Backend[Any], call: Call, grad: Tensor, wanted: Sequence[bool], kept: Tensor | None
) -> Tensors:
    # The forward's tensors may have been freed since.
    check_memory(("grad_output", *call.operator.names), (grad, *call.tensors))
    found: Tensors
    if is_empty(call):
        found = tuple(None if t is None else t.new_zeros(t.shape) for t in call.tensors)
    else:
        with autocast_off(), _profiled(call, "_backward"):
            found = backend.backward(call, grad, wanted, kept)
    return tuple(
        _fresh(gradient) if want and gradient is not None else None
        for gradient, want in zip(found, wanted)
    )


def _profiled(call: Call, suffix: str) -> AbstractContextManager[Any]:
    if not is_profiling():
        return nullcontext()
    return torch.profiler.record_function(f"deform_compat::{call.operator.name}{suffix}")


def _fresh(result: Tensor) -> Tensor:
    """Contiguous, as compiled graphs assume, and no view, which autograd would not let change."""
    result = result.contiguous()
    return result if result._base is None else result.detach()
