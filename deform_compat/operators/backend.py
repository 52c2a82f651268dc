"""What a back end is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic

from torch import Tensor

from deform_compat.core.torch_state import allows_reduced_matmul
from deform_compat.operators.base import CallT, Tensors


def new_like(tensor: Tensor | None, wanted: bool) -> Tensor | None:
    """A contiguous buffer for a tensor's gradient, if that is wanted."""
    return tensor.new_empty(tensor.shape) if wanted and tensor is not None else None


class Backend(ABC, Generic[CallT]):
    """One implementation of one operator.

    Its kernels get plain tensors and a non-empty output, with autograd and autocast off. They
    never change their arguments, and give each result the dtype of the tensor it belongs to.
    """

    name: str

    def reasons(self, call: CallT) -> list[str]:
        """Why this back end declines the call. No reasons means that it accepts."""
        return []

    @abstractmethod
    def forward(self, call: CallT) -> Tensor:
        """The output, in the first tensor's dtype."""

    def forward_keeping(self, call: CallT) -> tuple[Tensor, Tensor | None]:
        """The output, and a by-product that saves the backward some work."""
        return self.forward(call), None

    @abstractmethod
    def backward(
        self, call: CallT, grad: Tensor, wanted: Sequence[bool], kept: Tensor | None = None
    ) -> Tensors:
        """Gradients in the order of ``call.tensors``; those not wanted may be None.

        ``kept`` is the by-product of ``forward_keeping``, if the caller still has it.
        """

    def batched_backward(self, call: CallT, grad: Tensor) -> Tensors | None:
        """For a gradient under ``vmap``. None leaves that to the operator's plain form."""
        return None

    def declared(self, call: CallT) -> CallT:
        """The call under the rule that this back end follows at a kink."""
        return call

    def reduced_precision(self, call: CallT) -> bool:
        """Whether the user's settings let it round float32 products to TF32 or the like."""
        return allows_reduced_matmul(call[0].device.type)

    def caveat(self, call: CallT) -> str | None:
        """Why the reference is no measure of this call. ``owed`` is then."""
        return None

    def owed(self, call: CallT, grad: Tensor | None) -> list[tuple[Tensor | None, float]]:
        """The output and, under ``grad``, each gradient, with their tolerances."""
        raise NotImplementedError
