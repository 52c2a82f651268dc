"""The private parts of torch that a call may need.

All are looked up as this module loads, which is before anything is registered. So a torch that
has moved one gets a single clear error, and is left as it was.
"""

import functools
from typing import Any

import torch


class UnsupportedTorchError(ImportError, RuntimeError):
    pass


_missing: list[str] = []


def _find(path: str, owner: object = torch) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), owner)
    except AttributeError:
        _missing.append(f"{'torch' if owner is torch else type(owner).__name__}.{path}")


def require(*paths: str) -> None:
    """Raises unless torch has these, and all that was looked up before."""
    for path in paths:
        _find(path)
    names, _missing[:] = ", ".join(_missing), []
    if names:
        raise UnsupportedTorchError(
            f"deform_compat does not work with torch {torch.__version__}, which has no {names}. "
            f"Upgrade deform_compat, or install an earlier torch."
        )


# The dispatcher.
below_autograd = _find("_C._AutoDispatchBelowAutograd")
autocast_off = _find("_C._DisableAutocast")  # for eager code, on every device at once
function_modes_off = _find("_C.DisableTorchFunction")
private_device_type = _find("_C._get_privateuse1_backend_name")
has_kernel_for_key = _find("_C._dispatch_has_kernel_for_dispatch_key")
keys_of = _find("_C._dispatch_keys")
keys_after = _find("_C._dispatch_keyset_full_after")
parse_key = _find("_C._dispatch_key_parse")
is_key_included = _find("_C._dispatch_tls_is_dispatch_key_included")
count_modes = _find("_C._len_torch_dispatch_stack")
mode_at = _find("_C._get_dispatch_stack_at")
python_kernels = _find("library._impls")

# torch.func.
are_transforms_active = _find("_C._are_functorch_transforms_active")
top_transform = _find("_C._functorch.peek_interpreter_stack")
pop_transform = _find("_C._functorch.pop_dynamic_layer_stack")
push_transform = _find("_C._functorch.push_dynamic_layer_stack")
is_wrapped = _find("_C._functorch.is_functorch_wrapped_tensor")
unwrapped = _find("_C._functorch.get_unwrapped")
batch_axis = _find("_C._functorch.maybe_get_bdim")

# torch.jit.trace.
tracing_state = _find("_C._get_tracing_state")
set_tracing_state = _find("_C._set_tracing_state")
traced_value = _find("_C._get_value_trace")
set_traced_value = _find("_C._set_value_trace")

# Autograd.
is_profiling = _find("autograd._profiler_enabled")
running_node = _find("_C._current_autograd_node")
next_node_number = _find("autograd._get_sequence_nr")

# These are read where they are used.
_find("_op_dk", torch.ops.aten.add.Tensor)
_find("_dispatch_cache", torch.ops.aten.add.Tensor)
_find("_sequence_nr", torch.autograd.Function)
require("autograd.forward_ad._current_level", "Tensor._is_zerotensor")
