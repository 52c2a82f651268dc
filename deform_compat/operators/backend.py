"""What a back end is, and how one is called."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from deform_compat.core.arguments import check_memory
from deform_compat.core.differentiation import own_autograd
from deform_compat.core.private import autocast_off, is_profiling, new_empty
from deform_compat.core.torch_state import is_autocast_enabled
from deform_compat.operators.base import Call, CallT, Gradients, Wanted
from deform_compat.operators.calls import by_name, converted, differentiable

Kept = Sequence[Tensor]  # By-products of a forward, which save its backward some work.


class Rounding(NamedTuple):
    """What a back end rounds more coarsely than the dtype demands."""

    products: bool = False  # It multiplies in TF32 or the like, if the user's settings let it.
    positions: bool = False  # It adds the offset to the pixel's position in floating point.


class Backend(ABC, Generic[CallT]):
    """One implementation of one operator.

    It needs ``forward`` and ``backward``, and ``reasons`` if it has limits. The rest is optional.
    Its kernels get ordinary tensors and a non-empty output, with autograd and autocast off. They
    never change their arguments.
    """

    name: str
    serves_any_operator = False  # True for one that only hands the call on, whatever it is.
    # For a convolution, the numbers of axes that it takes. dispatch/planar.py converts the others.
    ranks: tuple[int, ...] = (2,)

    def reasons(self, call: CallT) -> list[str]:
        """Why this back end declines the call. With no reasons, it accepts.

        The first time that it is asked, it may compile its kernel and try it on a tiny call. That
        is a probe: see checking/probe.py.
        """
        return []

    @abstractmethod
    def forward(self, call: CallT) -> Tensor:
        """The output, in the input's dtype."""

    @abstractmethod
    def backward(self, call: CallT, grad: Tensor, wanted: Wanted) -> Gradients:
        """At least the gradients that are wanted, in any layout and floating dtype."""

    # For routing.

    def when_forced(self, call: CallT) -> Backend[CallT]:
        """The back end that takes this call when the user names this one in ``backend=``."""
        return self

    def is_likely_slower(self, call: CallT) -> bool:
        """Whether another accelerator kernel is likely to be faster, where nothing is measured."""
        return False

    # Shortcuts.

    def prepared(self, call: CallT) -> Callable[[CallT], Tensor] | None:
        """A quicker forward for calls with these very shapes, strides, dtypes and options.

        It runs with autocast as the caller left it, and gives a new contiguous tensor.
        """
        return None

    def forward_keeping(self, call: CallT) -> tuple[Tensor, Kept]:
        """The output, and by-products for ``backward_with``."""
        return self.forward(call), ()

    def backward_with(self, kept: Kept, call: CallT, grad: Tensor, wanted: Wanted) -> Gradients:
        """``kept`` has the forward's by-products, or is empty if the caller no longer has them."""
        return self.backward(call, grad, wanted)

    def batched_backward(self, call: CallT, grad: Tensor) -> Gradients | None:
        """For a gradient under ``vmap``. None leaves that to the operator's decomposition."""
        return None

    # For whoever checks its results or differentiates them again.

    def with_own_edge_rule(self, call: CallT) -> CallT:
        """The call, under the rule for the slope at an image's edge that this back end follows."""
        return call

    def rounding(self, call: CallT) -> Rounding:
        return Rounding()


AnyBackend = Backend[Any]  # For code that serves every operator.


class KeepingBackend(Backend[CallT]):
    """A back end that defines ``forward_keeping`` and ``backward_with``, and gets the plain two."""

    def forward(self, call: CallT) -> Tensor:
        output, _ = self.forward_keeping(call)
        return output

    def backward(self, call: CallT, grad: Tensor, wanted: Wanted) -> Gradients:
        return self.backward_with((), call, grad, wanted)


def new_gradients(call: Call, wanted: Wanted) -> Gradients:
    """An uninitialised contiguous buffer for each gradient that is wanted."""
    tensors = by_name(call).items()
    return {name: new_empty(tensor, tensor.shape) for name, tensor in tensors if name in wanted}


def by_autograd(forward: Callable[[CallT], Tensor], call: CallT, grad: Tensor) -> Gradients:
    """All the gradients, for a back end with no backward of its own. It runs the forward again."""

    def as_leaf(tensor: Tensor) -> Tensor:
        # A tensor that was made in inference mode can join a graph only as a copy.
        return tensor.clone() if tensor.is_inference() else tensor.detach()

    with own_autograd():
        call = converted(call, as_leaf)
        names = differentiable(call)
        leaves = [by_name(call)[name].requires_grad_() for name in names]
        gradients = torch.autograd.grad(forward(call), leaves, grad)
    return dict(zip(names, gradients))


def run_forward(backend: AnyBackend, call: Call, keep: bool) -> tuple[Tensor, Kept]:
    """Calls a back end as its contract says. ``keep`` asks for by-products for the backward."""
    if 0 in call.output_shape:
        return call.input.new_empty(call.output_shape), ()
    if call.input.is_cpu and not is_autocast_enabled("cpu") and not is_profiling():
        # The guards below would do nothing here, and slow a tiny call down. On a CPU the
        # backward does without by-products.
        return _fresh(backend.forward(call)), ()
    with autocast_off(), _profiled(call.operator.name):
        if keep:
            output, kept = backend.forward_keeping(call)
        else:
            output, kept = backend.forward(call), ()
    return _fresh(output), kept


def run_backward(
    backend: AnyBackend, call: Call, grad: Tensor, wanted: Wanted, kept: Kept
) -> Gradients:
    """Exactly the gradients that are wanted, in the order and the dtypes of their tensors."""
    # Sharding or offloading may have freed a tensor's memory since the forward.
    check_memory(("grad_output", *call.operator.names), (grad, *call.tensors))
    if 0 in call.output_shape:
        found = {name: buffer.zero_() for name, buffer in new_gradients(call, wanted).items()}
    else:
        with autocast_off(), _profiled(f"{call.operator.name}_backward"):
            found = backend.backward_with(kept, call, grad, wanted)
    return {
        name: _fresh(_in_dtype(found[name], tensor.dtype))
        for name, tensor in by_name(call).items()
        if name in wanted
    }


def _profiled(name: str) -> AbstractContextManager[object]:
    if is_profiling():
        return torch.profiler.record_function(f"deform_compat::{name}")
    return nullcontext()


def _in_dtype(result: Tensor, dtype: torch.dtype) -> Tensor:
    if result.dtype == dtype:
        return result
    return result.to(dtype, memory_format=torch.contiguous_format)  # Saves _fresh a second copy.


def _fresh(result: Tensor) -> Tensor:
    """Makes a result safe to hand out.

    Compiled graphs assume that it is contiguous. It is detached, because autograd does not let the
    caller change a view that a custom function returned.
    """
    return result.contiguous().detach()
