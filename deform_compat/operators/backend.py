"""What a back end is, and how one is called."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from deform_compat.core.arguments import check_memory
from deform_compat.core.private import autocast_off, is_profiling
from deform_compat.core.torch_state import is_autocast_enabled, private_autograd
from deform_compat.operators import base
from deform_compat.operators.base import Call, CallT, Gradients, Wanted, by_name, converted

Kept = Sequence[Tensor]


def new_gradients(call: Call, wanted: Wanted) -> Gradients:
    """A contiguous buffer for each."""
    return {name: t.new_empty(t.shape) for name, t in by_name(call).items() if name in wanted}


def by_autograd(forward: Callable[[CallT], Tensor], call: CallT, grad: Tensor) -> Gradients:
    """All the gradients, for a back end with no backward of its own. It runs the forward again."""
    with private_autograd():
        call = converted(call, lambda t: t.clone() if t.is_inference() else t.detach())
        leaves = {name: by_name(call)[name].requires_grad_() for name in base.differentiable(call)}
        return dict(zip(leaves, torch.autograd.grad(forward(call), list(leaves.values()), grad)))


class Rounding(NamedTuple):
    """What a back end rounds more coarsely than the dtype demands."""

    products: bool = False  # to TF32 or the like, if the user's settings let it
    positions: bool = False  # it adds the offset to the pixel's position in floating point


class Backend(ABC, Generic[CallT]):
    """One implementation of one operator.

    Its kernels get ordinary tensors and a non-empty output, with autograd and autocast off. They
    never change their arguments.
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
    def backward(self, call: CallT, grad: Tensor, wanted: Wanted) -> Gradients:
        """At least those that are wanted, in any layout and floating dtype."""

    def prepared(self, call: CallT) -> Callable[[CallT], Tensor] | None:
        """A quicker forward for calls with these very shapes, strides, dtypes and options.

        It runs with autocast as the caller left it, and gives a new contiguous tensor.
        """
        return None

    def in_halves(self, call: CallT) -> Backend[CallT]:
        """For a kernel whose lower half repeats the upper. Its gradient may be the halves' sum."""
        return self

    def forward_keeping(self, call: CallT) -> tuple[Tensor, Kept]:
        """The output, and by-products that save the backward some work."""
        return self.forward(call), ()

    def backward_with(self, kept: Kept, call: CallT, grad: Tensor, wanted: Wanted) -> Gradients:
        """``kept`` has those by-products, if the caller still has them."""
        return self.backward(call, grad, wanted)

    def batched_backward(self, call: CallT, grad: Tensor) -> Gradients | None:
        """For a gradient under ``vmap``. None leaves that to the operator's decomposition."""
        return None

    def declared(self, call: CallT) -> CallT:
        """The call under the rule that this back end follows at a kink."""
        return call

    def rounding(self, call: CallT) -> Rounding:
        return Rounding()


class KeepingBackend(Backend[CallT]):
    """For one that defines ``forward_keeping`` and ``backward_with``."""

    def forward(self, call: CallT) -> Tensor:
        output, _ = self.forward_keeping(call)
        return output

    def backward(self, call: CallT, grad: Tensor, wanted: Wanted) -> Gradients:
        return self.backward_with((), call, grad, wanted)


def run_forward(backend: Backend[Any], call: Call, keep: bool) -> tuple[Tensor, Kept]:
    if 0 in call.output_shape:
        return call.input.new_empty(call.output_shape), ()
    if call.input.is_cpu and not (is_autocast_enabled("cpu") or is_profiling()):
        return _fresh(backend.forward(call)), ()  # the guards below are felt in a tiny call
    with autocast_off(), _profiled(call, ""):
        output, kept = backend.forward_keeping(call) if keep else (backend.forward(call), ())
    return _fresh(output), kept


def run_backward(
    backend: Backend[Any], call: Call, grad: Tensor, wanted: Wanted, kept: Kept
) -> Gradients:
    # The forward's tensors may have been freed since.
    check_memory(("grad_output", *call.operator.names), (grad, *call.tensors))
    if 0 in call.output_shape:
        found = {name: buffer.zero_() for name, buffer in new_gradients(call, wanted).items()}
    else:
        with autocast_off(), _profiled(call, "_backward"):
            found = backend.backward_with(kept, call, grad, wanted)
    given = by_name(call)
    return {k: _fresh(_in_dtype(found[k], t.dtype)) for k, t in given.items() if k in wanted}


def _profiled(call: Call, suffix: str) -> AbstractContextManager[Any]:
    name = f"deform_compat::{call.operator.name}{suffix}"
    return torch.profiler.record_function(name) if is_profiling() else nullcontext()


def _in_dtype(result: Tensor, dtype: torch.dtype) -> Tensor:
    """In one copy with the change of layout."""
    same = result.dtype == dtype
    return result if same else result.to(dtype, memory_format=torch.contiguous_format)


def _fresh(result: Tensor) -> Tensor:
    """Contiguous, as compiled graphs assume, and no view, which autograd would not let change."""
    return result.contiguous().detach()
