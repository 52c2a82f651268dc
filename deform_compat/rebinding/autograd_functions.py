"""Other people's autograd functions around an extension. Their own forward and backward run.

Each class gets two things, until the undo: its methods without their refusal of other devices than
CUDA, and second derivatives that are right or an error.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import FunctionType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from deform_compat.core.torch_state import is_compiling
from deform_compat.export import foreign_functions
from deform_compat.process import modules
from deform_compat.rebinding import decorators, other_devices
from deform_compat.rebinding.second_derivatives import SecondDerivatives
from deform_compat.settings import state

_rebound = weakref.WeakSet[type]()


def rebind(functions: Iterable[Any], undo: ExitStack) -> None:
    for function in functions:
        if function not in _rebound:
            _rebind(function, undo)


def _rebind(function: Any, undo: ExitStack) -> None:
    name, theirs = modules.name_of(function), modules.methods_of(function)
    try:
        methods = {
            role: decorators.with_innermost(method, other_devices.without_refusal)
            for role, method in theirs.items()
        }
    except other_devices.MustRefuseError as error:
        state.findings.setdefault(name, set()).add(f"left: {error}")
        return
    insides = [modules.unwrapped(method) for method in theirs.values()]
    refused = [modules.unwrapped(method) for method in methods.values()] != insides
    if refused:
        state.findings.setdefault(name, set()).add(
            "its own code runs, without its refusal off CUDA"
        )
    elif not any(map(other_devices.may_reach_us, insides)):
        return
    _rebound.add(function)
    undo.callback(_rebound.discard, function)
    for role, method in _wrapped(function, methods).items():
        undo.callback(_restore, function, role, ours := staticmethod(method), vars(function)[role])
        setattr(function, role, ours)
    if modules.calls_ours(insides[0]):
        foreign_functions.open_to_tracers(function, undo)
    elif refused:
        foreign_functions.open_to_tracers(function, undo, off_cuda_only=True)


def _wrapped(function: Any, methods: dict[str, FunctionType]) -> dict[str, Callable[..., Any]]:
    their_forward = methods["forward"]
    if "backward" not in methods:
        return {"forward": their_forward}
    their_backward = methods["backward"]
    second_derivatives = SecondDerivatives(modules.name_of(function), their_backward)

    @functools.wraps(their_forward)
    def forward(ctx: Any, *arguments: Any, **keywords: Any) -> Any:
        output = their_forward(ctx, *arguments, **keywords)
        if not is_compiling() and _is_in_a_graph(ctx):
            second_derivatives.after_forward(ctx, arguments)
            if ctx._forward_cls is function and function.backward is backward:
                ctx._forward_cls = lasting  # autograd looks the backward up there, when it runs
        return output

    @functools.wraps(their_backward)
    def backward(ctx: Any, *grads: Any) -> Any:
        if is_compiling() or not torch.is_grad_enabled():
            return their_backward(ctx, *grads)
        return second_derivatives.backward_with_a_graph(ctx, *grads)

    # A graph that is made under the patch keeps this backward after the undo.
    lasting = type(function)(function.__name__, (function,), {"backward": staticmethod(backward)})
    wrappers: dict[str, Any] = {"forward": forward, "backward": backward}
    for wrapper in wrappers.values():
        wrapper.__code__ = wrapper.__code__.replace()  # torch.compile caches by code
    return wrappers


def _is_in_a_graph(ctx: object) -> bool:
    """A tracer passes a bare context. With ``setup_context``, a forward gets none."""
    return isinstance(ctx, BackwardCFunction) and any(ctx.needs_input_grad)


def _restore(function: Any, role: str, ours: object, theirs: object) -> None:
    if vars(function).get(role) is ours:  # a later method of theirs must stay
        setattr(function, role, theirs)
