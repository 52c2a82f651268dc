"""What ``assert_model_matches`` does with each deformable call, in each of its three runs."""

from __future__ import annotations

import sys
from collections import defaultdict, deque
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from deform_compat.checking import verify
from deform_compat.checking.tolerances import kink_distance, model_tolerance
from deform_compat.dispatch.routing import choose
from deform_compat.operators.backend import AnyBackend, Rounding
from deform_compat.operators.base import Call, Wanted
from deform_compat.operators.calls import differentiable
from deform_compat.operators.conv import CONV
from deform_compat.process.modules import frames_from
from deform_compat.settings.state import Observer
from deform_compat.testing.differences import Leeway, relative_difference

_MANY_KINKS = 1e-2  # As a share of a layer's samples.


class RunObserver(Observer):
    """Keeps the run's first problem, with the name of the layer that had it."""

    def __init__(self) -> None:
        self.problem: str | None = None
        self.layer_names: dict[int, str] = {}  # By the id of the module. The run fills them in.

    def note_problem(self, problem: str) -> None:
        if self.problem is None:
            self.problem = f"{self._running_layer()} is the first layer that differs: {problem}"

    def _running_layer(self) -> str:
        """The name of the innermost layer that has a method on the stack."""
        for frame in frames_from(sys._getframe()):
            variables = frame.f_code.co_varnames  # The parameters come first.
            if variables and variables[0] == "self":
                name = self.layer_names.get(id(frame.f_locals.get("self")))
                if name:  # The outermost module's name is empty.
                    return name
        return "the model"


class AsSetUp(RunObserver):
    """The first run. It holds each call to its tolerance, and keeps its output."""

    is_checking = True

    def __init__(self) -> None:
        super().__init__()
        self.saw_a_call = False
        self._tolerance = 0.0
        self._eps = 0.0
        self._has_many_kinks = False
        self._outputs: dict[Hashable, deque[Tensor]] = defaultdict(deque)
        # A call cannot say whether a backward follows: an extension's forward runs with grad off.
        self._has_backward = torch.is_grad_enabled()

    def see_call(self, backend: AnyBackend, call: Call, output: Tensor) -> Tensor:
        rounding = backend.rounding(call)
        self.saw_a_call = True
        self._tolerance = max(self._tolerance, model_tolerance(call, rounding))
        self._eps = max(self._eps, torch.finfo(output.dtype).eps)
        self._outputs[_kind_of(output)].append(output.detach().to("cpu", copy=True))

        wanted = self._gradients_to_check(backend, call)
        if self.problem is None:
            problem = verify.check(backend, call, output, wanted).problem
            if problem is not None:
                self.note_problem(problem)
        if wanted and output.numel() > 0 and _has_many_kinks(call, rounding):
            self._has_many_kinks = True
        return output

    def leeway(self) -> Leeway:
        """How far another run's results may be from this one's, given the calls so far."""
        return Leeway(self._tolerance, self._eps, compares_gradients=not self._has_many_kinks)

    def take_output_like(self, output: Tensor) -> Tensor | None:
        """The earliest output of that shape, dtype and device that has not been taken yet."""
        waiting = self._outputs[_kind_of(output)]
        return waiting.popleft() if waiting else None

    def _gradients_to_check(self, backend: AnyBackend, call: Call) -> Wanted:
        if not self._has_backward:
            return ()
        declines_backward = bool(backend.reasons(call._replace(training=True)))
        return () if declines_backward else differentiable(call)


class WithoutUs(RunObserver):
    """The second run. A call goes to the reference, unless it is one for torchvision's kernel.

    That kernel keeps a call if it would have had it without us, and gets it right.
    """

    def backend_for(self, call: Call, forced: str | None) -> str | None:
        is_torchvisions = call.operator is CONV and not call.fast
        if is_torchvisions and choose(call, forced=None).backend == "native":
            return None
        return forced


class Replaying(RunObserver):
    """The third run. It compares each output with the first run's, and gives the model that one.

    So no rounding builds up, flips a top-k or crosses a ReLU. The gradients are still this run's.
    """

    def __init__(self, first: AsSetUp) -> None:
        super().__init__()
        self._first = first

    def see_call(self, backend: AnyBackend, call: Call, output: Tensor) -> Tensor:
        earlier = self._first.take_output_like(output)
        if earlier is None:
            return output
        tolerance = self._first.leeway().tolerance
        error = relative_difference(earlier, output.detach().cpu())
        is_close = error <= tolerance  # This is false for NaN.
        if not is_close:
            self.note_problem(f"its output is off by {error:.2g} (tolerance {tolerance:.2g})")
        replayed: Tensor = _WithValues.apply(output, earlier.to(output.device))
        return replayed


class _WithValues(torch.autograd.Function):
    """Gives ``values`` in the forward, and sends the gradient to ``tensor``."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad, None


def _has_many_kinks(call: Call, rounding: Rounding) -> bool:
    """Untrained attention samples at whole pixels, where rounding picks the slope."""
    distance = kink_distance(call, rounding)
    for crop in call.operator.crops(call):
        for is_kink in call.operator.kinks(crop.call, distance).values():
            if is_kink.float().mean() > _MANY_KINKS:
                return True
    return False


def _kind_of(output: Tensor) -> Hashable:
    return output.device, output.dtype, output.shape
