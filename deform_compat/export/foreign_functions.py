"""Lets ``torch.jit.trace`` see inside other packages' autograd functions around our extensions.

The tracer takes an autograd function for a black box, which it can neither save nor export. So
while it traces, we call the function's ``forward`` directly. That is right only for an extension
that we supply, since a compiled one runs nothing that the tracer can see.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType
from typing import Any

import torch
from torch.autograd.function import Function, FunctionCtx

from deform_compat.core.torch_state import hidden_from_dynamo, is_tracing
from deform_compat.dispatch.export_choices import is_forced, writes_functions
from deform_compat.names import DEFORMABLE_FUNCTIONS
from deform_compat.process import deformable_code, modules

Apply = Callable[..., object]

_MMDEPLOY_DOMAINS = ("mmcv::", "mmdeploy::")
# These are in the names of the entry points for attention and aggregation.
_GATHERS = ("deform_attn", "deformable_aggregation", "dcnv3", "dcnv4")

# What each class's ``apply`` does for now. The key is the class's id, since Dynamo cannot compare
# or hash an autograd function.
_replacements: dict[int, Apply] = {}


def open_all_to_tracers(undo: ExitStack) -> None:
    """Opens each autograd function that exists by now, and calls an extension that we supplied."""
    for function, forward in deformable_code.callers_of_extensions(DEFORMABLE_FUNCTIONS):
        if deformable_code.calls_ours(forward):
            open_to_tracers(function, undo)


def open_to_tracers(function: type[Function], undo: ExitStack, off_cuda_only: bool = False) -> None:
    """``off_cuda_only`` is for a function whose CUDA tensors go to a real build."""
    if "apply" in vars(function):
        return  # It is open already, or the project has an ``apply`` of its own.
    if not deformable_code.calls_an_entry_point(function, DEFORMABLE_FUNCTIONS):
        return
    apply = function.apply

    def opened(*arguments: object, **keywords: object) -> object:
        if not is_tracing():
            return apply(*arguments, **keywords)
        if off_cuda_only and any(getattr(argument, "is_cuda", False) for argument in arguments):
            return apply(*arguments, **keywords)
        if _keeps_its_onnx_node(function, has_real_build=off_cuda_only):
            return apply(*arguments, **keywords)
        return function.forward(FunctionCtx(), *arguments, **keywords)

    _replace_apply(function, opened, undo)


def _keeps_its_onnx_node(function: type[Function], has_real_build: bool) -> bool:
    """Whether an ONNX export is to use the function's ``symbolic``, in place of our operator."""
    symbolic = getattr(function, "symbolic", None)  # MMDeploy leaves None where there was none.
    if symbolic is None or not torch.onnx.is_in_onnx_export() or is_forced():
        return False
    if writes_functions() and deformable_code.calls_an_entry_point(function, _GATHERS):
        return False
    return has_real_build or "mmdeploy" in sys.modules or not _is_only_for_mmdeploy(function)


def _is_only_for_mmdeploy(function: Any) -> bool:
    """Whether the class came with a symbolic that writes one of MMDeploy's nodes.

    One that someone has assigned since, or that writes another node, is what that person wants.
    """
    symbolic = function.symbolic
    if type(symbolic) is not FunctionType:
        return False
    came_with_it = symbolic.__qualname__ == f"{function.__qualname__}.symbolic"
    texts = [constant for constant in symbolic.__code__.co_consts if isinstance(constant, str)]
    return came_with_it and any(text.startswith(_MMDEPLOY_DOMAINS) for text in texts)


def _replace_apply(function: type[Function], replacement: Apply, undo: ExitStack) -> None:
    """Replaces it in the class but not its subclasses, and in each module that has a name for it.

    A layer may keep our ``apply`` past the undo, so each call looks up what is in force.
    """
    theirs = function.apply

    # Dynamo in torch 2.10 crashes if ``theirs`` itself is in the closure of an outdated ``apply``.
    def call_theirs(*arguments: object, **keywords: object) -> object:
        return theirs(*arguments, **keywords)

    def apply(cls: type[Function], *arguments: object, **keywords: object) -> object:
        if id(cls) == id(function):
            in_force = _replacements.get(id(function), call_theirs)
            return in_force(*arguments, **keywords)
        return _inherited_apply(function, cls)(*arguments, **keywords)

    _replacements[id(function)] = replacement
    undo.callback(_replacements.pop, id(function))

    function.apply = classmethod(apply)  # type: ignore[arg-type, assignment, method-assign]
    undo.callback(delattr, function, "apply")

    ours = function.apply
    undo.callback(_rebind_aliases, function, ours, theirs)
    _rebind_aliases(function, theirs, ours)


@hidden_from_dynamo
def _inherited_apply(function: Any, subclass: type[Function]) -> Any:
    """This is a function of its own because Dynamo crashes on ``super`` of an autograd function."""
    return super(function, subclass).apply


def _rebind_aliases(function: type[Function], old: Apply, new: Apply) -> None:
    """Projects write ``deform_conv = DeformConvFunction.apply``, and import that name elsewhere."""
    home = modules.globals_of(sys.modules.get(function.__module__))
    if not _names_for(old, home):
        return  # Searching every module is slow, and the first alias is beside the class.
    for namespace in modules.all_globals():
        for name in _names_for(old, namespace):
            namespace[name] = new


def _names_for(method: Apply, namespace: dict[str, object]) -> list[str]:
    # Each lookup makes a new bound method, so ``is`` would not do. The type is compared first, to
    # keep ``==`` away from tensors and lazy objects.
    return [
        name
        for name, value in list(namespace.items())
        if type(value) is type(method) and value == method
    ]
