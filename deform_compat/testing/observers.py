"""What ``assert_model_matches`` does with each deformable call, in each of its runs."""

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
from deform_compat.operators.backend import Backend
from deform_compat.operators.base import Call, differentiable
from deform_compat.operators.conv import CONV
from deform_compat.process.modules import frames_from
from deform_compat.settings.state import Observer
from deform_compat.testing.differences import relative_difference

_MANY_KINKS = 1e-2  # of a layer's samples


class _Naming(Observer):
    """Keeps the first problem, with the name of the layer that had it."""

    def __init__(self) -> None:
        self.problem: str | None = None
        self.layers: dict[int, str] = {}  # each module's name, by its id

    def note_problem(self, problem: str) -> None:
        self.problem = self.problem or f"{self._layer()} is the first layer that differs: {problem}"

    def _layer(self) -> str:
        for frame in frames_from(sys._getframe()):
            is_a_method = frame.f_code.co_varnames[:1] == ("self",)
            if is_a_method and (name := self.layers.get(id(frame.f_locals.get("self")))):
                return name
        return "the model"


class AsSetUp(_Naming):
    """Holds each call to its tolerance, and keeps its output."""

    is_checking = True

    def __init__(self) -> None:
        super().__init__()
        self.allowed = 0.0  # for the model's results
        self.rounding = 0.0  # that of the coarsest dtype
        self.has_kinks = False
        self.outputs: dict[Hashable, deque[Tensor]] = defaultdict(deque)
        self._has_backward = torch.is_grad_enabled()

    def see_call(self, backend: Backend[Any], call: Call, output: Tensor) -> Tensor:
        rounding, training = backend.rounding(call), call._replace(training=True)
        self.allowed = max(self.allowed, model_tolerance(call, rounding))
        self.rounding = max(self.rounding, torch.finfo(output.dtype).eps)
        self.outputs[_kind_of(output)].append(output.detach().to("cpu", copy=True))
        # An extension's forward cannot tell whether a backward follows.
        wanted = (
            differentiable(call) if self._has_backward and not backend.reasons(training) else ()
        )
        if not self.problem and (problem := verify.problem_with(backend, call, output, wanted)):
            self.note_problem(problem)
        # Untrained attention samples at whole pixels, where rounding picks the slope.
        for crop in call.operator.crops(call) if wanted and output.numel() else ():
            for near in call.operator.kinks(crop.call, kink_distance(call, rounding)).values():
                self.has_kinks |= bool(near.float().mean() > _MANY_KINKS)
        return output


class WithoutUs(_Naming):
    """Leaves a call to torchvision's kernel if it would have gone there, and that gets it right."""

    def backend_for(self, call: Call, forced: str | None) -> str | None:
        is_torchvisions = call.operator is CONV and not call.fast
        return None if is_torchvisions and choose(call, None).backend == "native" else forced


class Replaying(_Naming):
    """Compares each whole output with the first run's, and then hands the model the first run's.

    So no rounding builds up, flips a top-k or crosses a ReLU. The gradients are still its own.
    """

    def __init__(self, first: AsSetUp) -> None:
        super().__init__()
        self._first = first

    def see_call(self, backend: Backend[Any], call: Call, output: Tensor) -> Tensor:
        if not (waiting := self._first.outputs[_kind_of(output)]):
            return output
        earlier, allowed = waiting.popleft(), self._first.allowed
        if not (error := relative_difference(earlier, output.detach().cpu())) <= allowed:
            self.note_problem(f"its output is off by {error:.2g} (tolerance {allowed:.2g})")
        replayed: Tensor = _WithValues.apply(output, earlier.to(output.device))
        return replayed


class _WithValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad, None


def _kind_of(output: Tensor) -> Hashable:
    return output.device, output.dtype, output.shape
