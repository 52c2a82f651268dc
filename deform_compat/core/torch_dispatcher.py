"""torch's dispatcher: its keys and kernels."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from deform_compat.core.torch_state import hidden_from_dynamo

_TORCH: Any = torch
_C = _TORCH._C

below_autograd = _C._AutoDispatchBelowAutograd
private_device_type = _C._get_privateuse1_backend_name
LIBRARY_FILE: str = _C.__file__


def dispatch_key(device_type: str) -> str:
    if device_type == "cpu":
        return "CPU"
    if hasattr(_C, "_dispatch_key_for_device"):
        return str(_C._dispatch_key_for_device(device_type))
    if device_type == private_device_type():
        return "PrivateUse1"
    return device_type.title() if device_type in ("lazy", "meta") else device_type.upper()


def has_registered_kernel(operator: str, key: str) -> bool:
    """Fallbacks do not count."""
    try:
        return bool(_C._dispatch_has_kernel_for_dispatch_key(operator, key))
    except RuntimeError:  # the operator is not defined, or this torch lacks the key
        return False


def stand_in(library: Any, overload: Any, key: str, kernel: Callable[..., Any]) -> bool:
    """Registers a kernel, unless this torch lacks the key or another Python kernel has the slot.

    Under a dispatch mode torch runs the last Python kernel that a slot was given. So those of
    others, such as torchvision's CUDA autocast rule, must stay.
    """
    name = overload.overloadpacket.__name__
    slot = f"{library.ns}/{name}/{key}"
    try:
        _C._dispatch_has_kernel_for_dispatch_key(overload.name(), key)
    except RuntimeError:
        return False
    if slot in _TORCH.library._impls:
        return False
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(name, hidden_from_dynamo(kernel), key)
    _TORCH.library._impls.discard(slot)  # or torch would refuse the next package that wants it
    overload._dispatch_cache.clear()  # torch.compile's dispatcher never sees a change by itself
    return True


def call_kernel(overload: Any, key: str, arguments: tuple[Any, ...]) -> Any:
    if not _C._has_torch_function(arguments):
        return overload._op_dk(_parse_key(key), *arguments)
    # A function mode, such as `with torch.device(...)`, would dispatch the call from the top.
    with _C.DisableTorchFunction():
        return overload._op_dk(_parse_key(key), *arguments)


def call_device_kernel(overload: Any, arguments: tuple[Any, ...]) -> Any:
    """Goes on from ``BackendSelect`` as if that had no kernel."""
    keys = functools.reduce(
        _C.DispatchKeySet.__or__,
        [_C._dispatch_keys(tensor) for tensor in arguments if isinstance(tensor, torch.Tensor)],
    )
    keys = keys & _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
    with _C.DisableTorchFunction():
        if hasattr(overload, "redispatch"):
            return overload.redispatch(keys, *arguments)
        return overload._op_dk(keys.highestPriorityTypeId(), *arguments)


@functools.cache
def _parse_key(key: str) -> Any:
    return _C._dispatch_key_parse(key)
