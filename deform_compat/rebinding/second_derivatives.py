"""Second derivatives through someone's autograd function around an extension.

Such a function is marked ``once_differentiable``, which raises only if the gradient that comes in
requires one. After ``output.sum()`` it does not, and a gradient penalty is dropped with no error.

Our extensions' backwards can be differentiated. So under ``create_graph=True``, the function's own
backward runs without that mark. The result is right if that backward works on the very tensors that
the forward was given. A tensor that the forward computed has no history, and is an *obstacle*, as
is a backward that cuts the graph. The first derivative then still works, but it passes through a
*barrier*, which raises if it is differentiated.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import is_dataclass
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from deform_compat.core.torch_state import hidden_from_dynamo
from deform_compat.names import OTHER_ENTRY_POINTS
from deform_compat.process import deformable_code, modules
from deform_compat.rebinding import decorators, supplied_calls
from deform_compat.rebinding.lookups import lookups_in

_NAMES_THAT_CUT_A_GRAPH = {
    "detach",
    "detach_",
    "data",
    "numpy",
    "item",
    "tolist",
    "no_grad",
    "set_grad_enabled",
}
_FIRST_ORDER = "this operator has only first derivatives"
_NO_GRAPH = "its backward records no graph"
_KEEPS_A_RESULT = (
    "its forward keeps a tensor that it computed or converted, and that has no history. "
    "Do that step before the function is applied, and leave autocast off around it"
)


class _Obstacle(NamedTuple):
    message: str
    # An empty tensor whose graph leads to the forward's arguments. Autograd runs only the nodes on
    # the way to the gradients that are asked for, and would skip a barrier that led nowhere.
    anchor: Tensor


class SecondDerivatives:
    """The second derivatives of one autograd function."""

    def __init__(self, name: str, backward: FunctionType) -> None:
        self._name = name
        self._backward = backward
        self._unmarked_backward = decorators.without(once_differentiable, backward)
        self._reason_in_backward = _reason_in(modules.unwrapped(backward))

    @hidden_from_dynamo
    def after_forward(self, ctx: Any, arguments: Sequence[object]) -> None:
        """Looks for an obstacle, while the forward's arguments are still known."""
        reason = self._reason_against(ctx, ctx.to_save or (), arguments)
        ctx.deform_compat_obstacle = None if reason is None else self._obstacle(reason, arguments)

    @hidden_from_dynamo
    def backward_with_a_graph(self, ctx: Any, *grads: Tensor) -> object:
        if not hasattr(ctx, "deform_compat_obstacle"):
            self._check_unseen_forward(ctx)
        elif ctx.deform_compat_obstacle is not None:
            with torch.no_grad():
                results = self._backward(ctx, *grads)
            return _behind_barriers(results, ctx.deform_compat_obstacle, grads)
        results = self._unmarked_backward(ctx, *grads)
        if any(_has_a_graph(result) for result in _tensors_in([results])):
            return results
        return _behind_barriers(results, self._obstacle(_NO_GRAPH, ctx.saved_tensors), grads)

    def _check_unseen_forward(self, ctx: Any) -> None:
        """For a forward that began before we took the function over.

        Its arguments are gone. A saved tensor that requires a gradient was surely one of them, but
        there may have been more. So no anchor can be made, and an obstacle raises at once.
        """
        saved = ctx.saved_tensors
        known_arguments = [tensor for tensor in _tensors_in(saved) if tensor.requires_grad]
        reason = self._reason_against(ctx, saved, known_arguments)
        if reason is not None:
            raise RuntimeError(self._message(reason))

    def _reason_against(
        self, ctx: object, saved: Sequence[object], arguments: Sequence[object]
    ) -> str | None:
        if self._reason_in_backward is not None:
            return self._reason_in_backward
        if _keeps_a_result(ctx, saved, arguments):
            return _KEEPS_A_RESULT
        return None

    def _message(self, reason: str) -> str:
        return f"{self._name} cannot be differentiated twice here, since {reason}."

    def _obstacle(self, reason: str, sources: Sequence[object]) -> _Obstacle:
        message = self._message(reason)
        with torch.enable_grad():
            anchor = _Barrier.apply(message, torch.empty(0, device="cpu"), *_tensors_in(sources))
        return _Obstacle(message, anchor)


class _Barrier(torch.autograd.Function):
    """Passes a tensor on as if it were made from the sources, and raises in the backward."""

    @staticmethod
    def forward(ctx: Any, message: str, tensor: Tensor, *sources: Tensor) -> Tensor:
        ctx.message = message
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError(ctx.message)


def _behind_barriers(results: object, obstacle: _Obstacle, grads: Sequence[Tensor]) -> object:
    """``results`` is what a backward returned: one gradient or None, or a tuple of those."""
    if isinstance(results, tuple):
        return tuple(_behind_a_barrier(result, obstacle, grads) for result in results)
    return _behind_a_barrier(results, obstacle, grads)


def _behind_a_barrier(result: object, obstacle: _Obstacle, grads: Sequence[Tensor]) -> object:
    if not isinstance(result, Tensor):
        return result
    return _Barrier.apply(obstacle.message, result, obstacle.anchor, *grads)


def _reason_in(backward: FunctionType) -> str | None:
    """Why this backward can never be differentiated, or None."""
    code = backward.__code__
    cutting_names = _NAMES_THAT_CUT_A_GRAPH.intersection(code.co_names)
    # The built-in ``float(tensor)`` cuts the graph, and the method ``tensor.float()`` does not.
    globals_read = {lookup.path[0] for lookup in lookups_in(code)}
    if "float" in globals_read:
        cutting_names.add("float")
    if cutting_names:
        return f"its backward uses `{min(cutting_names)}`"
    if any(deformable_code.is_entry_point(name, OTHER_ENTRY_POINTS) for name in code.co_names):
        return _FIRST_ORDER
    if supplied_calls.reaches_a_first_order_backward(backward):
        return _FIRST_ORDER
    return None


def _has_a_graph(result: Tensor) -> bool:
    """A decorator may hide ``once_differentiable`` from us, which then adds a node that raises.

    torch has no public class for that node, so its name is all that we can go by.
    """
    return result.grad_fn is not None and not result.grad_fn.name().endswith("Error")


def _keeps_a_result(ctx: object, saved: Sequence[object], arguments: Sequence[object]) -> bool:
    """Whether the forward kept a floating-point tensor that is not one of its arguments."""
    argument_ids = {id(argument) for argument in arguments}
    for tensor in _tensors_in([*saved, *vars(ctx).values()]):
        if id(tensor) in argument_ids or tensor.numel() == 0 or not tensor.is_floating_point():
            continue
        if not _is_a_dummy_bias(tensor, ctx):
            return True
    return False


def _is_a_dummy_bias(tensor: Tensor, ctx: object) -> bool:
    """Without a bias, mmdet's modulated convolution saves one element that nothing reads."""
    return getattr(ctx, "with_bias", None) is False and tensor.shape == (1,)


def _tensors_in(values: Sequence[object]) -> list[Tensor]:
    """The tensors among these values, and inside their containers and records at any depth."""
    tensors = []
    seen_ids: set[int] = set()
    queue = list(values)
    for value in queue:  # The loop adds to the queue as it goes.
        # This runs after every forward, and most values are options, so those are passed first.
        if value is None or isinstance(value, (int, float, str)) or id(value) in seen_ids:
            continue
        seen_ids.add(id(value))
        if isinstance(value, (list, tuple)):
            queue.extend(value)
        elif isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, dict):
            queue.extend(value.values())
        elif isinstance(value, SimpleNamespace) or is_dataclass(value):
            queue.extend(getattr(value, "__dict__", {}).values())
    return tensors
