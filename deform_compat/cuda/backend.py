"""What the two triton back ends share: their reasons to decline, and the probe."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, NamedTuple, TypeVar

import torch

from deform_compat.checking.probe import probe
from deform_compat.core.dtypes import HALF_DTYPES
from deform_compat.core.torch_state import allows_reduced_matmul
from deform_compat.cuda.launch import PIXEL_LIMIT, output_pixels
from deform_compat.cuda.requirements import unmet_requirements
from deform_compat.cuda.tiling import Layer
from deform_compat.operators.backend import Backend
from deform_compat.operators.window import WindowCall

CallT = TypeVar("CallT", bound=WindowCall)


class _Variant(NamedTuple):
    """All that selects the compiled kernels."""

    device: torch.device
    layer: Layer
    dtypes: tuple[torch.dtype | None, ...]
    zero_edge: bool

    def __str__(self) -> str:
        layer, dtype = self.layer, str(self.dtypes[0]).removeprefix("torch.")
        return (
            f"{layer.kernel[0]}x{layer.kernel[1]} kernels in {dtype} with {layer.channels} to "
            f"{layer.outputs} channels (groups {layer.groups}, offset groups {layer.offset_groups})"
        )


class TritonBackend(Backend[CallT]):
    name = "triton"

    def reasons(self, call: CallT) -> list[str]:
        reasons = []
        if call.training and torch.are_deterministic_algorithms_enabled():
            reasons.append("its backward adds atomically, so it is not deterministic")
        if _too_many_pixels(call):
            reasons.append("it counts pixels only up to 2**30")
        return (
            reasons or unmet_requirements(call.input.device, call.input.dtype) or self._probe(call)
        )

    @abstractmethod
    def layer(self, call: CallT) -> Layer: ...

    def arithmetic(self, call: CallT) -> str:
        if call.input.dtype in HALF_DTYPES:
            return "half"
        return "tf32" if self.reduced_precision(call) else "ieee"

    def reduced_precision(self, call: CallT) -> bool:
        # Most AMD GPUs have no TF32, and Triton refuses to compile it for them.
        return call.input.is_cuda and not torch.version.hip and allows_reduced_matmul("cuda")

    @abstractmethod
    def tiny_call(self, call: CallT, **options: Any) -> CallT:
        """A random call of the same layer. ``options`` are those that both operators have."""

    def _probe(self, call: CallT) -> list[str]:
        """Runs the very kernels that the call will run, so it costs no extra compilation."""
        if 0 in call.output_shape:
            return []  # no kernel will run
        dtypes = tuple([None if tensor is None else tensor.dtype for tensor in call.tensors])
        variant = _Variant(call.input.device, self.layer(call), dtypes, call.zero_edge)
        return probe(self, variant, variant, lambda: [self._probe_call(call)], call.training)

    def _probe_call(self, call: CallT) -> Any:
        height, width = call.window.kernel
        tiny: Any = self.tiny_call(
            call,
            kernel=(height, width),
            size=(height + 3, width + 7),  # 6x6 outputs in two images: a tile and a part of one
            stride=(1, 2),
            padding=(1, 2),
            device=call.input.device,
        )
        tensors = [
            None if ours is None or theirs is None else ours.to(theirs.dtype)
            for ours, theirs in zip(tiny.tensors, call.tensors)
        ]
        return tiny.with_tensors(tensors)._replace(zero_edge=call.zero_edge)


def _too_many_pixels(call: WindowCall) -> bool:
    (height, width), (kernel, stride, padding, dilation) = call.image_size, call.window
    reach = max(height, width) + 2 * max(padding) + max(stride) + max(kernel) * max(dilation)
    return max(call.input.shape[0] * height * width, output_pixels(call), reach) > PIXEL_LIMIT
