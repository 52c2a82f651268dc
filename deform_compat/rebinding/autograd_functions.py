"""Takes over someone's autograd function around an extension. Its own forward and backward run.

Until the undo, its methods lose their refusal of other devices than CUDA, they take any batch,
and its second derivatives are either right or an error.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from itertools import islice
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, Function

from deform_compat.core import old_torch
from deform_compat.core.torch_state import hidden_from_dynamo, is_compiling
from deform_compat.export import foreign_functions
from deform_compat.process import deformable_code, modules
from deform_compat.rebinding import any_batch, decorators, fallbacks, other_devices
from deform_compat.rebinding.second_derivatives import SecondDerivatives
from deform_compat.settings import state

Method = Callable[..., object]

_MOST_FRAMES_TO_THE_FORWARD = 16  # Our own frames count too, as do their helpers and decorators.
# Dynamo in torch 2.11 gives an autograd function a gradient of zeros if two steps of its forward
# return the output, as an in-place operation or an idle ``to`` does. A real build would have broken
# the graph, so the program meets this only with us. 2.14 is mended, and those near may not be.
_DYNAMO_LOSES_GRADIENTS = bool(torch.__version__ >= "2.10" and torch.__version__ < "2.14")

_rebound: weakref.WeakSet[type[Function]] = weakref.WeakSet()


class _Wrappers(NamedTuple):
    forward: Method
    backward: Method


@hidden_from_dynamo
def rebind(function: type[Function], undo: ExitStack) -> None:
    """Takes over a function whose own methods call an entry point of an extension."""
    if function in _rebound:
        return
    theirs = deformable_code.methods_of(function)
    try:
        copies = {
            role: decorators.with_innermost(method, other_devices.without_refusal)
            for role, method in theirs.items()
        }
    except other_devices.MustRefuseError as error:
        _note(function, f"left: {error}")
        return

    # without_refusal gives back the very same function if that refuses nothing.
    their_bodies = [modules.unwrapped(method) for method in theirs.values()]
    new_bodies = [modules.unwrapped(method) for method in copies.values()]
    had_a_refusal = new_bodies != their_bodies
    if had_a_refusal:
        _note(function, "its own code runs, without its refusal off CUDA")
    elif not any(other_devices.may_reach_us(body) for body in their_bodies):
        return

    copies = {
        role: decorators.with_innermost(method, any_batch.with_a_dividing_step)
        for role, method in copies.items()
    }
    _install(function, copies["forward"], copies.get("backward"), undo)
    if deformable_code.calls_ours(modules.unwrapped(theirs["forward"])):
        foreign_functions.open_to_tracers(function, undo)
    elif had_a_refusal:
        foreign_functions.open_to_tracers(function, undo, off_cuda_only=True)


@hidden_from_dynamo
def rebind_the_caller(undo: ExitStack) -> None:
    """Takes over the function whose forward is calling our extension at this moment.

    It may reach the extension through a helper, an alias or its base class, where ``rebind`` does
    not look. It has got this far, so it has no refusal to lose, but its second derivatives need us.
    """
    ctx = _context_of_the_calling_forward()
    if not _is_in_a_graph(ctx):
        return
    function = ctx._forward_cls
    if function in _rebound:
        return
    package = str(function.__module__).partition(".")[0]
    if package == "torch":  # A reentrant checkpoint is an autograd function too.
        return
    if _is_python(function.forward) and _is_python(function.backward):
        _install(function, function.forward, function.backward, undo)


def _note(function: type[Function], note: str) -> None:
    state.findings.setdefault(modules.name_of(function), set()).add(note)


def _context_of_the_calling_forward() -> Any:
    """The first argument of the nearest ``forward`` on the stack, which may be a layer's."""
    for frame in islice(modules.frames_from(sys._getframe()), _MOST_FRAMES_TO_THE_FORWARD):
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount > 0:
            return frame.f_locals.get(code.co_varnames[0])
    return None


def _is_in_a_graph(ctx: object) -> bool:
    """A tracer passes a bare context, and a function with ``setup_context`` gets none at all."""
    return isinstance(ctx, BackwardCFunction) and any(ctx.needs_input_grad)


def _is_python(method: object) -> bool:
    return type(modules.unwrapped(method)) is FunctionType


def _install(
    function: type[Function], forward: FunctionType, backward: FunctionType | None, undo: ExitStack
) -> None:
    _rebound.add(function)
    undo.callback(_rebound.discard, function)
    if backward is None:
        _replace_method(function, "forward", forward, undo)
        return
    wrappers = _wrappers_around(function, forward, backward)
    _replace_method(function, "forward", wrappers.forward, undo)
    _replace_method(function, "backward", wrappers.backward, undo)


def _replace_method(function: type[Function], name: str, method: Method, undo: ExitStack) -> None:
    theirs = vars(function).get(name)
    ours = staticmethod(method)
    undo.callback(modules.restore_in_class, function, name, ours, theirs)
    setattr(function, name, ours)


def _wrappers_around(
    function: type[Function], their_forward: FunctionType, their_backward: FunctionType
) -> _Wrappers:
    guarded_forward = fallbacks.guarded(their_forward)
    second_derivatives = SecondDerivatives(modules.name_of(function), their_backward)

    @_fit_for_dynamo
    @functools.wraps(their_forward)
    def forward(*arguments: object, **keywords: object) -> object:
        output = guarded_forward(*arguments, **keywords)
        if is_compiling():
            return _with_new_tensors(output) if _DYNAMO_LOSES_GRADIENTS else output
        after_forward(*arguments)
        return output

    @_fit_for_dynamo
    @functools.wraps(their_backward)
    def backward(*arguments: Any) -> object:
        # Inside a backward, autograd is on only under create_graph=True.
        if is_compiling() or not torch.is_grad_enabled():
            return their_backward(*arguments)
        return backward_with_a_graph(*arguments)

    # Dynamo in older torch can trace those two only if their closures hold nothing but functions.
    # So whatever needs another object is in these two.

    def after_forward(ctx: Any = None, *arguments: object) -> None:
        if not _is_in_a_graph(ctx):
            return
        second_derivatives.after_forward(ctx, arguments)
        # A subclass, or a backward that the program has set since, must not be overruled.
        if ctx._forward_cls is function and function.backward is backward:
            ctx._forward_cls = keeper_of_our_backward

    def backward_with_a_graph(ctx: Any, *grads: Tensor) -> object:
        return second_derivatives.backward_with_a_graph(ctx, *grads)

    # Autograd looks a backward up in ``ctx._forward_cls`` when it runs, perhaps after the undo. By
    # then the class refuses the CPU again, so graphs point to this subclass, which no undo changes.
    metaclass: type = type(function)
    members = {"backward": staticmethod(backward)}
    keeper_of_our_backward = metaclass(function.__name__, (function,), members)
    return _Wrappers(forward, backward)


def _with_new_tensors(output: object) -> object:
    """A forward's result, with copies that no other step of its graph has returned."""
    if isinstance(output, Tensor):
        return output.clone()
    if type(output) is tuple:
        return tuple(part.clone() if isinstance(part, Tensor) else part for part in output)
    return output


def _fit_for_dynamo(wrapper: Method) -> Method:
    # torch.compile keeps its graphs by code object, so each class's wrapper needs its own.
    wrapper.__code__ = wrapper.__code__.replace()
    if old_torch.DYNAMO_READS_OUR_CODE:
        return wrapper
    return hidden_from_dynamo(wrapper)  # Old Dynamo crashes where a wrapper passes ``ctx`` on.
