"""What a back end is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic

from torch import Tensor

from deform_compat.core.calls import CallT, Tensors
from deform_compat.core.torch_state import allows_reduced_matmul


def new_like(tensor: Tensor | None, wanted: bool) -> Tensor | None:
    """A contiguous buffer for a tensor's gradient, if that is wanted."""
    return tensor.new_empty(tensor.shape) if wanted and tensor is not None else None


class Backend(ABC, Generic[CallT]):
    """One implementation of one operator.

    Its kernels get plain tensors and a non-empty output, with autograd and autocast off. They
    never change their arguments, and give each result the dtype of the tensor it belongs to.
    """

    name: str

    @abstractmethod
    def reasons(self, call: CallT) -> list[str]:
        """Why this back end declines the call. No reasons means that it accepts."""

    @abstractmethod
    def forward(self, call: CallT) -> Tensor:
        """The output, in the input's dtype."""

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

    def zero_edge(self, call: CallT) -> bool:
        """Whether the offset gradient that it gives at coordinate -1 is zero."""
        return call.zero_edge

    def reduced_precision(self, call: CallT) -> bool:
        """Whether the user's settings let it round float32 products to TF32 or the like."""
        return allows_reduced_matmul(call.input.device.type)
