"""Other packages' autograd functions around our extensions, which a tracer takes for a black box.

While it traces, such a function's forward runs without the box. A compiled extension runs nothing
that the tracer sees, so only those that we supply qualify.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

from deform_compat.core.torch_state import hidden_from_dynamo, is_tracing
from deform_compat.export.decomposition import forced
from deform_compat.names import ENTRY_POINTS
from deform_compat.process import modules

# By the id of their class, since Dynamo cannot compare or hash an autograd function.
_replacements: dict[int, Callable[..., Any]] = {}


def open_all_to_tracers(undo: ExitStack) -> None:
    for function, forward in modules.callers_of_extensions():
        if modules.calls_ours(forward):
            open_to_tracers(function, undo)


def open_to_tracers(function: Any, undo: ExitStack, off_cuda_only: bool = False) -> None:
    """``off_cuda_only`` is for a function whose CUDA tensors go to a real build."""
    if "apply" in vars(function) or not modules.calls_an_entry_point(function, ENTRY_POINTS):
        return
    apply = function.apply

    def opened(*arguments: Any, **keywords: Any) -> Any:
        if not is_tracing():
            return apply(*arguments, **keywords)
        if off_cuda_only and any(getattr(one, "is_cuda", False) for one in arguments):
            return apply(*arguments, **keywords)
        if hasattr(function, "symbolic") and torch.onnx.is_in_onnx_export() and not forced.get():
            return apply(*arguments, **keywords)  # mmdeploy's node
        return function.forward(FunctionCtx(), *arguments, **keywords)

    _replace_apply(function, opened, undo)


def _replace_apply(function: Any, replacement: Any, undo: ExitStack) -> None:
    """In the class but not its subclasses, and under every name that a module has for it.

    A layer may keep our ``apply`` past the undo, so each call looks up what is in force.
    """
    theirs = function.apply

    def call_theirs(*arguments: Any, **keywords: Any) -> Any:
        """Dynamo in torch 2.10 crashes on ``theirs`` in the closure of an outdated ``apply``."""
        return theirs(*arguments, **keywords)

    def apply(cls: Any, *arguments: Any, **keywords: Any) -> Any:
        if id(cls) == id(function):
            return _replacements.get(id(function), call_theirs)(*arguments, **keywords)
        return _inherited_apply(function, cls)(*arguments, **keywords)

    _replacements[id(function)] = replacement
    undo.callback(_replacements.pop, id(function))
    function.apply = classmethod(apply)
    undo.callback(delattr, function, "apply")
    undo.callback(_swap_names, function.apply, theirs)
    _swap_names(theirs, function.apply)


@hidden_from_dynamo
def _inherited_apply(function: Any, subclass: Any) -> Any:
    """Kept apart, because Dynamo crashes on ``super`` of an autograd function."""
    return super(function, subclass).apply


def _swap_names(old: Any, new: Any) -> None:
    def aliases(names: dict[str, Any]) -> list[str]:
        return [k for k, value in list(names.items()) if type(value) is type(old) and value == old]

    if aliases(modules.globals_of(sys.modules.get(old.__self__.__module__))):
        for names in modules.all_globals():
            names.update(dict.fromkeys(aliases(names), new))
