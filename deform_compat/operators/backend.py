"""What a back end is, and how one is called."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from deform_compat.core.arguments import check_memory
from deform_compat.core.private import autocast_off, is_profiling
from deform_compat.core.torch_state import is_autocast_enabled
from deform_compat.operators.base import Call, CallT, Tensors


def new_like(tensor: Tensor | None, wanted: bool) -> Tensor | None:
    """A contiguous buffer for a tensor's gradient, if that is wanted."""
    return tensor.new_empty(tensor.shape) if wanted and tensor is not None else None


def in_dtypes_of(call: Call, gradients: Tensors, wanted: Sequence[bool]) -> Tensors:
    """The wanted gradients, each in the dtype of its tensor."""
    return tuple(
        gradient.to(tensor.dtype) if want and tensor is not None and gradient is not None else None
        for gradient, tensor, want in zip(gradients, call.tensors, wanted)
    )


class Rounding(NamedTuple):
    """What a back end rounds more coarsely than the dtype demands."""

    products: bool = False  # to TF32 or the like, if the user's settings let it
    positions: bool = False  # it adds the offset to the pixel's position in floating point


class Backend(ABC, Generic[CallT]):
    """One implementation of one operator.

    Its kernels get plain tensors and a non-empty output, with autograd and autocast off. They
    never change their arguments, and give each result the dtype of the tensor it belongs to.
    """

    name: str

    def reasons(self, call: CallT) -> list[str]:
        """Why this back end declines the call. No reasons means that it accepts."""
        return []

    def when_forced(self, call: CallT) -> Backend[CallT]:
        """What ``backend=`` gets for this call."""
        return self

    def yields(self, call: CallT) -> bool:
        """Whether another accelerator kernel is likely to be faster, where nothing is measured."""
        return False

    @abstractmethod
    def forward(self, call: CallT) -> Tensor:
        """The output, in the first tensor's dtype."""

    @abstractmethod
    def backward(self, call: CallT, grad: Tensor, wanted: Sequence[bool]) -> Tensors:
        """Gradients in the order of ``call.tensors``; those not wanted may be None."""

    def forward_keeping(self, call: CallT) -> tuple[Tensor, Tensor | None]:
        """The output, and a by-product that saves the backward some work."""
        return self.forward(call), None

    def backward_with(
        self, kept: Any, call: CallT, grad: Tensor, wanted: Sequence[bool]
    ) -> Tensors:
        """``kept`` is that by-product, if the caller still has it."""
        return self.backward(call, grad, wanted)

    def batched_backward(self, call: CallT, grad: Tensor) -> Tensors | None:
        """For a gradient under ``vmap``. None leaves that to the operator's plain form."""
        return None

    def declared(self, call: CallT) -> CallT:
        """The call under the rule that this back end follows at a kink."""
        return call

    def rounding(self, call: CallT) -> Rounding:
        return Rounding()


def run_forward(backend: Backend[Any], call: Call, keep: bool) -> tuple[Tensor, Tensor | None]:
    if 0 in call.output_shape:
        return call[0].new_empty(call.output_shape), None
    if call[0].is_cpu and not (is_autocast_enabled("cpu") or is_profiling()):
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
    if 0 in call.output_shape:
        found = tuple(None if t is None else t.new_zeros(t.shape) for t in call.tensors)
    else:
        with autocast_off(), _profiled(call, "_backward"):
            found = backend.backward_with(kept, call, grad, wanted)
    return tuple(
        _fresh(gradient) if want and gradient is not None else None
        for gradient, want in zip(found, wanted)
    )


def _profiled(call: Call, suffix: str) -> AbstractContextManager[Any]:
    name = f"deform_compat::{call.operator.name}{suffix}"
    return torch.profiler.record_function(name) if is_profiling() else nullcontext()


def _fresh(result: Tensor) -> Tensor:
    """Contiguous, as compiled graphs assume, and no view, which autograd would not let change."""
    return result.contiguous().detach()
