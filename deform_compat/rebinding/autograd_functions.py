"""Other people's autograd functions around an extension. Their own forward and backward run.

Each class gets two things, until the undo: its methods without their refusal of other devices than
CUDA, and second derivatives that are right or an error.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import islice
from types import FunctionType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from deform_compat.core import old_torch
from deform_compat.core.torch_state import hidden_from_dynamo, is_compiling
from deform_compat.export import foreign_functions
from deform_compat.process import modules
from deform_compat.rebinding import decorators, fallbacks, other_devices, second_derivatives
from deform_compat.settings import state

_rebound = weakref.WeakSet[type]()
_FRAMES_TO_THE_FUNCTION = 16


@hidden_from_dynamo
def rebind(functions: Iterable[Any], undo: ExitStack) -> None:
    """For those that name an entry point in their own methods."""
    for function in functions:
        if function not in _rebound:
            _rebind(function, undo)


@hidden_from_dynamo
def rebind_the_caller(undo: ExitStack) -> None:
    """From inside our extension: a function may reach it through a helper, an alias or its base."""
    ctx = _first_argument_of_the_calling_forward()
    if not _is_in_a_graph(ctx) or (function := ctx._forward_cls) in _rebound:
        return
    methods = {"forward": function.forward, "backward": function.backward}
    is_python = all(type(modules.unwrapped(one)) is FunctionType for one in methods.values())
    is_torchs = str(function.__module__).partition(".")[0] == "torch"  # such as a checkpoint
    if is_python and not is_torchs:
        _install(function, methods, undo)


def _first_argument_of_the_calling_forward() -> Any:
    for frame in islice(modules.frames_from(sys._getframe()), _FRAMES_TO_THE_FUNCTION):
        if frame.f_code.co_name == "forward" and frame.f_code.co_argcount:
            return frame.f_locals.get(frame.f_code.co_varnames[0])
    return None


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
        notes = state.findings.setdefault(name, set())
        notes.add("its own code runs, without its refusal off CUDA")
    elif not any(map(other_devices.may_reach_us, insides)):
        return
    _install(function, methods, undo)
    if modules.calls_ours(modules.unwrapped(theirs["forward"])):
        foreign_functions.open_to_tracers(function, undo)
    elif refused:
        foreign_functions.open_to_tracers(function, undo, off_cuda_only=True)


def _install(function: Any, methods: dict[str, FunctionType], undo: ExitStack) -> None:
    _rebound.add(function)
    undo.callback(_rebound.discard, function)
    for role, method in _wrapped(function, methods).items():
        ours = staticmethod(method)
        undo.callback(modules.restore_in_class, function, role, ours, vars(function).get(role))
        setattr(function, role, ours)


def _wrapped(function: Any, methods: dict[str, FunctionType]) -> dict[str, Callable[..., Any]]:
    their_forward = methods["forward"]
    if "backward" not in methods:
        return {"forward": their_forward}
    their_backward = methods["backward"]
    guarded_forward = fallbacks.guarded(their_forward)
    derivatives = second_derivatives.SecondDerivatives(modules.name_of(function), their_backward)

    # Dynamo in older torch can trace the wrappers only if their closures hold just functions.
    def after_forward(ctx: Any = None, *arguments: object) -> None:
        if not _is_in_a_graph(ctx):
            return
        derivatives.after_forward(ctx, arguments)
        if ctx._forward_cls is function and function.backward is wrappers["backward"]:
            ctx._forward_cls = lasting  # autograd looks the backward up there, when it runs

    def backward_with_a_graph(ctx: Any, *grads: Any) -> Any:
        return derivatives.backward_with_a_graph(ctx, *grads)

    @functools.wraps(their_forward)
    def forward(*arguments: Any, **keywords: Any) -> Any:
        output = guarded_forward(*arguments, **keywords)
        if not is_compiling():
            after_forward(*arguments)
        return output

    @functools.wraps(their_backward)
    def backward(*arguments: Any) -> Any:
        if is_compiling() or not torch.is_grad_enabled():
            return their_backward(*arguments)
        return backward_with_a_graph(*arguments)

    wrappers: dict[str, Any] = {"forward": forward, "backward": backward}
    for role, wrapper in wrappers.items():
        wrapper.__code__ = wrapper.__code__.replace()  # torch.compile caches by code
        if not old_torch.DYNAMO_READS_OUR_CODE:  # it would crash where they pass ``ctx`` on
            wrappers[role] = hidden_from_dynamo(wrapper)
    # A graph that is made under the patch keeps this backward after the undo.
    kept = {"backward": staticmethod(wrappers["backward"])}
    lasting = type(function)(function.__name__, (function,), kept)
    return wrappers


def _is_in_a_graph(ctx: object) -> bool:
    """A tracer passes a bare context. With ``setup_context``, a forward gets none."""
    return isinstance(ctx, BackwardCFunction) and any(ctx.needs_input_grad)
