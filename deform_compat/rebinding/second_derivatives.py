"""Second derivatives through someone's autograd function around an extension.

Such a function is marked ``once_differentiable``, which raises only if the gradient that comes in
requires one. After ``output.sum()`` it does not, and a gradient penalty is dropped with no error.

Our extensions' backwards can be differentiated. So under ``create_graph=True`` their own backward
runs without that mark. That is right if it works on the forward's very arguments. Anything that the
forward computed has no history, and then the second derivative is an error.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from deform_compat.core.torch_state import hidden_from_dynamo
from deform_compat.names import OTHER_ENTRY_POINTS
from deform_compat.process import modules
from deform_compat.rebinding import decorators
from deform_compat.rebinding.cuda_refusals import lookups_in

_CUT_THE_GRAPH = {
    "detach",
    "detach_",
    "data",
    "numpy",
    "item",
    "tolist",
    "no_grad",
    "set_grad_enabled",
}
_SCALARS = {int, float, bool, str, type(None)}
_NO_GRAPH = "its backward records no graph"
_KEEPS_A_RESULT = (
    "its forward keeps a tensor that it computed or converted, and that has no history. "
    "Do that step before the function is applied, and leave autocast off around it"
)


class _Obstacle(NamedTuple):
    message: str
    anchor: Tensor  # leads to the forward's arguments, so that autograd does not skip the error


class SecondDerivatives:
    """Of one autograd function."""

    def __init__(self, name: str, backward: FunctionType) -> None:
        self._name, self._backward = name, backward
        self._differentiable = decorators.without(once_differentiable, backward)
        self._lasting_reason = _reason_in(modules.unwrapped(backward))

    @hidden_from_dynamo
    def after_forward(self, ctx: Any, arguments: Sequence[object]) -> None:
        reason = self._lasting_reason
        if not reason and _keeps_a_result(ctx, ctx.to_save or (), arguments):
            reason = _KEEPS_A_RESULT
        ctx.deform_compat_obstacle = self._obstacle(reason, arguments) if reason else None

    @hidden_from_dynamo
    def backward_with_a_graph(self, ctx: Any, *grads: Tensor) -> Any:
        if not hasattr(ctx, "deform_compat_obstacle"):
            self._check_unseen_forward(ctx)
        elif obstacle := ctx.deform_compat_obstacle:
            with torch.no_grad():
                results = self._backward(ctx, *grads)
            return self._barred(results, obstacle, grads)
        results = self._differentiable(ctx, *grads)
        if any(map(_has_a_graph, _tensors_in([results]))):
            return results
        return self._barred(results, self._obstacle(_NO_GRAPH, ctx.saved_tensors), grads)

    def _check_unseen_forward(self, ctx: Any) -> None:
        """Only what requires a gradient is surely an argument. With no anchor, we raise at once."""
        saved = ctx.saved_tensors
        arguments = [tensor for tensor in _tensors_in(saved) if tensor.requires_grad]
        if self._lasting_reason or _keeps_a_result(ctx, saved, arguments):
            raise RuntimeError(self._message(self._lasting_reason or _KEEPS_A_RESULT))

    def _message(self, reason: str) -> str:
        return f"{self._name} cannot be differentiated twice here, since {reason}."

    def _obstacle(self, reason: str, sources: Sequence[object]) -> _Obstacle:
        message = self._message(reason)
        with torch.enable_grad():
            anchor = _Barrier.apply(message, torch.empty(0, device="cpu"), *_tensors_in(sources))
        return _Obstacle(message, anchor)

    def _barred(self, results: Any, obstacle: _Obstacle, grads: Sequence[Tensor]) -> Any:
        def barred(result: object) -> object:
            if not isinstance(result, Tensor):
                return result
            return _Barrier.apply(obstacle.message, result, obstacle.anchor, *grads)

        return tuple(map(barred, results)) if isinstance(results, tuple) else barred(results)


class _Barrier(torch.autograd.Function):
    """Passes a tensor on as if it were made from the sources, and raises in the backward."""

    @staticmethod
    def forward(ctx: Any, message: str, tensor: Tensor, *sources: Tensor) -> Tensor:
        ctx.message = message
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError(ctx.message)


def _reason_in(backward: Callable[..., Any]) -> str:
    names = set(backward.__code__.co_names)
    builtins = {"float"} & {path[0] for _, path in lookups_in(backward.__code__)}  # not the method
    if cutting := sorted(names & _CUT_THE_GRAPH | builtins):
        return f"its backward uses `{cutting[0]}`"
    if any(modules.is_entry_point(name, OTHER_ENTRY_POINTS) for name in names):
        return "this operator has only first derivatives"
    return ""


def _has_a_graph(result: Tensor) -> bool:
    """A ``once_differentiable`` that a decorator hid from us gives a node that only raises."""
    return result.grad_fn is not None and not result.grad_fn.name().endswith("Error")


def _keeps_a_result(ctx: Any, saved: Sequence[object], arguments: Sequence[object]) -> bool:
    given = set(map(id, arguments))
    lacks_bias = getattr(ctx, "with_bias", None) is False
    for tensor in _tensors_in([*saved, *vars(ctx).values()]):
        if id(tensor) not in given and tensor.numel() and tensor.is_floating_point():
            is_a_dummy_bias = lacks_bias and tensor.shape == (1,)
            if not is_a_dummy_bias:
                return True
    return False


def _tensors_in(values: Sequence[object]) -> list[Tensor]:
    """In containers and records too. It runs after every forward, so numbers are passed first."""
    tensors, pending, seen = [], list(values), set[int]()
    for value in pending:
        if type(value) in _SCALARS or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, (list, tuple)):
            pending += value
        elif isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, SimpleNamespace) or is_dataclass(value):
            pending += getattr(value, "__dict__", {}).values()
    return tensors
