"""What TorchScript, Dynamo and the cache of compiled graphs must be told about the wrappers."""

from __future__ import annotations

import functools
import sys
from contextlib import ExitStack

import torch

from deform_compat.cuda_as.wrappers import Wrapper

# Dynamo calls these as it compiles, and keeps only the answer. callers.py sees for whom it asks.
_FOLDED = ("torch.cuda.is_available",)


def introduce_to_torchscript(wrapper: Wrapper) -> None:
    """It lists its built-in functions at first use, so this must come before one is replaced."""
    builtins = sys.modules.get("torch.jit._builtins")
    if builtins is None:
        return  # TorchScript is being removed from torch.
    operator = builtins._find_builtin(wrapper.original)
    if operator is not None:
        builtins._register_builtin(wrapper.public, operator)


def introduce_to_dynamo(wrapper: Wrapper) -> None:
    from torch._dynamo import decorators

    from deform_compat.core import old_torch  # It would have loaded Dynamo, if imported earlier.

    _hide_our_code_from_dynamo()
    if not wrapper.serves_all and wrapper.path not in _FOLDED:
        # The graph must break here, since inside it the caller would be torch.
        decorators._disallow_in_graph_helper(throw_if_not_allowed=False)(wrapper.public)
    elif not old_torch.DYNAMO_COMPARES_FUNCTIONS and wrapper.is_built_in:
        decorators.allow_in_graph([wrapper, wrapper.original])


@functools.cache  # Once is enough.
def _hide_our_code_from_dynamo() -> None:
    """A wrapper that Dynamo had rewritten would see other frames than its caller's."""
    # Before 2.3, the rules are in a module of another name.
    rules = sys.modules.get("torch._dynamo.skipfiles") or sys.modules["torch._dynamo.trace_rules"]
    rules.add(__package__)


def keep_cache_apart(name: str, undo: ExitStack) -> None:
    """Graphs are stored on disk under a text that still says "cuda". No other run may find ours."""
    settings = getattr(getattr(torch.compiler, "config", None), "_config", {})
    tag = settings.get("cache_key_tag")
    if tag is None:
        return  # This release stores a graph only once its devices have been resolved.
    # An assignment to the setting itself would hold in this thread alone.
    ours = f"{torch.compiler.config.cache_key_tag} cuda_as={name}"
    undo.callback(setattr, tag, "env_value_force", tag.env_value_force)
    tag.env_value_force = ours
