"""What TorchScript and Dynamo must be told about the wrappers."""

from __future__ import annotations

from contextlib import ExitStack

import torch
from torch.jit import _builtins

from deform_compat.cuda_as.wrappers import Wrapper
from deform_compat.process.import_hook import when_imported


def introduce_to_torchscript(wrapper: Wrapper) -> None:
    """It knows its built-in functions by identity. This must precede the wrapper's first use."""
    operator = _builtins._find_builtin(wrapper.original)
    if operator is not None:
        _builtins._register_builtin(wrapper, operator)


def prepare_dynamo(name: str, eager: list[object], undo: ExitStack) -> None:
    def prepare() -> None:
        from torch._dynamo import decorators

        rules = getattr(torch._dynamo, "skipfiles", None) or torch._dynamo.trace_rules
        rules.add(__package__)
        decorators._disallow_in_graph_helper(throw_if_not_allowed=False)
        for one in eager:
            decorators._disallow_in_graph_helper(throw_if_not_allowed=False)(one)

    undo.callback(when_imported("torch._dynamo", prepare))
