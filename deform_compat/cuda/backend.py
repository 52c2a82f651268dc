"""What the triton back ends share: their reasons to decline, and the probe."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable
from typing import NamedTuple

import torch

from deform_compat.checking.probe import probe
from deform_compat.core.dtypes import dtype_name
from deform_compat.cuda.arguments import PIXEL_LIMIT
from deform_compat.cuda.requirements import unmet_requirements
from deform_compat.operators.backend import Backend
from deform_compat.operators.base import CallT


class _Variant(NamedTuple):
    """All that selects the compiled kernels. Each variant has a probe of its own."""

    layer: Hashable
    input_dtype: torch.dtype
    dtypes: tuple[torch.dtype | None, ...]
    follows_extensions: bool
    repeatable: bool

    def __str__(self) -> str:
        return f"{self.layer} in {dtype_name(self.input_dtype)}"


class TritonBackend(Backend[CallT]):
    name = "triton"

    def reasons(self, call: CallT) -> list[str]:
        if self.most_pixels(call) > PIXEL_LIMIT:
            return ["it counts pixels only up to 2**30"]
        if unmet := unmet_requirements(call.input.device, call.input.dtype):
            return unmet
        return self._failed_probe(call)

    @abstractmethod
    def layer(self, call: CallT) -> Hashable:
        """The sizes that select the compiled kernels. The result prints as a phrase."""

    @abstractmethod
    def follows_extensions(self, call: CallT) -> bool:
        """The call's ``zero_edge`` or ``skips_nan``, which also selects the compiled kernels."""

    @abstractmethod
    def most_pixels(self, call: CallT) -> int:
        """The largest number that the kernels hold in 32 bits."""

    @abstractmethod
    def tiny_call(self, call: CallT) -> CallT:
        """A random call of the same layer on the same device, in any dtypes."""

    def _failed_probe(self, call: CallT) -> list[str]:
        """The probe runs the very kernels that the call will, so it costs no extra compilation."""
        if 0 in call.output_shape:
            return []  # No kernel will run.
        variant = _Variant(
            layer=self.layer(call),
            input_dtype=call.input.dtype,
            dtypes=tuple(None if tensor is None else tensor.dtype for tensor in call.tensors),
            follows_extensions=self.follows_extensions(call),
            repeatable=call.training and torch.are_deterministic_algorithms_enabled(),
        )
        return probe(
            self,
            call.input.device,
            key=variant,
            subject=variant,
            tiny_calls=lambda: [self._probe_call(call)],
            backward=call.training,
        )

    def _probe_call(self, call: CallT) -> CallT:
        """The tiny call, in the call's dtypes, and without the tensors that the call lacks."""
        tiny = self.tiny_call(call)
        tensors = [
            None if drawn is None or given is None else drawn.to(given.dtype)
            for drawn, given in zip(tiny.tensors, call.tensors)
        ]
        return tiny.with_tensors(tensors)
