"""What the triton back ends share: their reasons to decline, the probe, and two launches."""

from abc import abstractmethod
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from deform_compat.checking.probe import probe
from deform_compat.core.dtypes import dtype_name
from deform_compat.cuda import launch
from deform_compat.cuda.requirements import backward_mode, unmet_requirements
from deform_compat.cuda.sums import Sums, units_for
from deform_compat.operators.backend import Backend
from deform_compat.operators.base import CallT, Gradients, Wanted
from deform_compat.operators.window import WindowCall

WindowT = TypeVar("WindowT", bound=WindowCall)
_MOST_TAPS = 2**16  # the probe would take minutes


class _Variant(NamedTuple):
    """All that selects the compiled kernels."""

    layer: Hashable
    dtypes: tuple[Any, ...]
    rule: bool  # the call's zero_edge or skips_nan
    repeatable: bool

    def __str__(self) -> str:
        return f"{self.layer} in {dtype_name(next(iter(self.dtypes)))}"


class TritonBackend(Backend[CallT]):
    name = "triton"

    def reasons(self, call: CallT) -> list[str]:
        if self.most_pixels(call) > launch.PIXEL_LIMIT:
            return ["it counts pixels only up to 2**30"]
        return unmet_requirements(call.input.device, call.input.dtype) or self._probe(call)

    @abstractmethod
    def layer(self, call: CallT) -> Hashable:
        """What selects the compiled kernels, apart from the dtypes. It prints as a phrase."""

    @abstractmethod
    def most_pixels(self, call: CallT) -> int:
        """The largest number that the kernels hold in 32 bits."""

    @abstractmethod
    def tiny_call(self, call: CallT) -> CallT:
        """A random call of the same layer on the same device, in any dtypes."""

    def _probe(self, call: CallT) -> list[str]:
        """Runs the very kernels that the call will run, so it costs no extra compilation."""
        if 0 in call.output_shape:
            return []  # no kernel will run
        dtypes = tuple([None if tensor is None else tensor.dtype for tensor in call.tensors])
        rule = getattr(call, "zero_edge", False) or getattr(call, "skips_nan", False)
        repeatable = call.training and torch.are_deterministic_algorithms_enabled()
        variant = _Variant(self.layer(call), dtypes, rule, repeatable)
        device, calls = call.input.device, lambda: [self._probe_call(call)]
        return probe(self, device, variant, variant, calls, call.training)

    def _probe_call(self, call: CallT) -> CallT:
        tiny = self.tiny_call(call)
        tensors = [
            None if ours is None or theirs is None else ours.to(theirs.dtype)
            for ours, theirs in zip(tiny.tensors, call.tensors)
        ]
        return tiny.with_tensors(tensors)


class TritonGather(TritonBackend[CallT]):
    """The aggregation and attention, whose kernels take their arguments alike."""

    differentiable: tuple[str, ...]  # the image, the positions and their weights

    @abstractmethod
    def plan(self, call: CallT, *mode: bool) -> tuple[Any, Any, Any]:
        """The grid, the numbers and the constants."""

    def forward(self, call: CallT) -> Tensor:
        grid, numbers, constants = self.plan(call)
        output = call.input.new_empty(call.output_shape)
        kernel = launch.kernel(call.operator.folder, "forward")
        launch.start(kernel, grid, (*launch.readable(*call.tensors), output), numbers, *constants)
        return output

    def backward(self, call: CallT, grad: Tensor, wanted: Wanted) -> Gradients:
        grid, numbers, constants = self.plan(call, *backward_mode(grad))
        *_, weights = floats = tuple([getattr(call, name) for name in self.differentiable])
        flags = [name in wanted for name in self.differentiable]
        sums = Sums(floats, flags, constants[-1], units_for((grad, weights), weights.numel()))
        tensors = (launch.vector_loadable(grad), *launch.readable(*call.tensors), sums.tensors)
        kernel = launch.kernel(call.operator.folder, "backward")
        launch.start(kernel, grid, tensors, (sums.flags, *numbers), *constants)
        return dict(zip(self.differentiable, sums.results()))


class TritonWindowBackend(TritonBackend[WindowT]):
    def reasons(self, call: WindowT) -> list[str]:
        if call.taps > _MOST_TAPS:
            return [f"it takes at most {_MOST_TAPS} taps, got {call.taps}"]
        return super().reasons(call)

    def most_pixels(self, call: WindowT) -> int:
        (height, width), (kernel, stride, padding, dilation) = call.image_size, call.window
        reach = max(height, width) + 2 * max(padding) + max(stride) + max(kernel) * max(dilation)
        return max(call.input.shape[0] * height * width, launch.output_pixels(call), reach)

    @abstractmethod
    def sample_like(self, call: WindowT, **options: Any) -> Any:
        """A random call of the same layer. ``options`` are those that both operators have."""

    def tiny_call(self, call: WindowT) -> WindowT:
        height, width = call.window.kernel
        tiny: WindowT = self.sample_like(
            call,
            kernel=(height, width),
            size=(height + 3, width + 7),  # 6x6 outputs in two images: a tile and a part of one
            stride=(1, 2),
            padding=(1, 2),
            device=call.input.device,
        )._replace(zero_edge=call.zero_edge)
        return tiny
