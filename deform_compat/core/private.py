"""The private parts of torch that a call may need.

All are looked up as this module loads, which is before anything is registered. So a torch that
has moved one gets a single clear error, and is left as it was.

tests/core/test_unknown_torch.py finds the paths in this file's text, and hides each in turn. So
keep every lookup on one line.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager

    from torch import Tensor
    from torch._C import DispatchKey, DispatchKeySet
    from torch._C._functorch import CInterpreter
    from torch.autograd.graph import Node

    _Guard = Callable[[], AbstractContextManager[None]]


class UnsupportedTorchError(ImportError, RuntimeError):
    """This release of torch lacks a private name that we need."""


_missing: list[str] = []  # The names that were not found, until ``require`` reports them.


def _find(path: str, owner: object = torch) -> Any:
    """The attribute at a dotted path. If there is none, it notes that for ``require``."""
    try:
        return functools.reduce(getattr, path.split("."), owner)
    except AttributeError:
        owner_name = "torch" if owner is torch else type(owner).__name__
        _missing.append(f"{owner_name}.{path}")
        return None


def require(*paths: str) -> None:
    """Raises unless torch has these, and all that was looked up before."""
    for path in paths:
        _find(path)
    if not _missing:
        return
    names = ", ".join(_missing)
    _missing.clear()
    raise UnsupportedTorchError(
        f"deform_compat does not work with torch {torch.__version__}, which has no {names}. "
        f"Upgrade deform_compat, or install an earlier torch."
    )


# Contexts that turn a part of the dispatcher off.
below_autograd: _Guard = _find("_C._AutoDispatchBelowAutograd")
autocast_off: _Guard = _find("_C._DisableAutocast")  # It covers every device, but only eager code.
function_modes_off: _Guard = _find("_C.DisableTorchFunction")

# The dispatcher's keys and kernels.
private_device_type: Callable[[], str] = _find("_C._get_privateuse1_backend_name")
has_kernel_for_key: Callable[[str, str], bool] = _find("_C._dispatch_has_kernel_for_dispatch_key")
keys_of: Callable[[Tensor], DispatchKeySet] = _find("_C._dispatch_keys")
keys_after: Callable[[DispatchKey], DispatchKeySet] = _find("_C._dispatch_keyset_full_after")
parse_key: Callable[[str], DispatchKey] = _find("_C._dispatch_key_parse")
is_key_included: Callable[[DispatchKey], bool] = _find("_C._dispatch_tls_is_dispatch_key_included")
python_kernels: set[str] = _find("library._impls")  # Each is "namespace/operator/key".

# The stack of dispatch modes.
count_modes: Callable[[], int] = _find("_C._len_torch_dispatch_stack")
mode_at: Callable[[int], object] = _find("_C._get_dispatch_stack_at")

# torch.func's stack of transforms, and its wrappers around tensors.
are_transforms_active: Callable[[], bool] = _find("_C._are_functorch_transforms_active")
top_transform: Callable[[], CInterpreter | None] = _find("_C._functorch.peek_interpreter_stack")
pop_transform: Callable[[], object] = _find("_C._functorch.pop_dynamic_layer_stack")
push_transform: Callable[[object], int] = _find("_C._functorch.push_dynamic_layer_stack")
is_wrapped: Callable[[Tensor], bool] = _find("_C._functorch.is_functorch_wrapped_tensor")
unwrapped: Callable[[Tensor], Tensor] = _find("_C._functorch.get_unwrapped")
batch_axis: Callable[[Tensor], int] = _find("_C._functorch.maybe_get_bdim")  # It is -1 for none.

# torch.jit.trace. Its state is None when it is not tracing.
tracing_state: Callable[[], object] = _find("_C._get_tracing_state")
set_tracing_state: Callable[[object], None] = _find("_C._set_tracing_state")
traced_value: Callable[[Tensor], torch.Value] = _find("_C._get_value_trace")
set_traced_value: Callable[[Tensor, torch.Value], None] = _find("_C._set_value_trace")

# New tensors, for the few places where a tiny call would feel a wrapper. ``cuda_as`` wraps
# ``torch.empty`` and the methods of ``Tensor``, but not these objects under them.
empty: Callable[..., Tensor] = _find("_VariableFunctions.empty", torch._C)
zeros: Callable[..., Tensor] = _find("_VariableFunctions.zeros", torch._C)
new_empty: Callable[..., Tensor] = _find("new_empty", torch.Tensor.__base__)
new_zeros: Callable[..., Tensor] = _find("new_zeros", torch.Tensor.__base__)

# Autograd.
is_profiling: Callable[[], bool] = _find("autograd._profiler_enabled")
running_node: Callable[[], Node | None] = _find("_C._current_autograd_node")
next_node_number: Callable[[], int] = _find("autograd._get_sequence_nr")

# These belong to an object or change over time, so they are read where they are used.
_find("_op_dk", torch.ops.aten.add.Tensor)
_find("_dispatch_cache", torch.ops.aten.add.Tensor)
_find("_sequence_nr", torch.autograd.Function)
require("autograd.forward_ad._current_level", "Tensor._is_zerotensor")
