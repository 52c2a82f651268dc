"""torch's dispatcher: its keys and kernels."""

import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import has_torch_function

from deform_compat.core import old_torch, private
from deform_compat.core.torch_state import hidden_from_dynamo

_BELOW_BACKEND_SELECT = private.keys_after(private.parse_key("BackendSelect"))
_parse_key = functools.cache(private.parse_key)


def dispatch_key(device_type: str) -> str:
    if device_type != "cpu" and device_type == private.private_device_type():
        return "PrivateUse1"
    return device_type.title() if device_type in ("lazy", "meta", "vulkan") else device_type.upper()


def has_registered_kernel(name: str, key: str) -> bool:
    """Fallbacks do not count."""
    try:
        return bool(private.has_kernel_for_key(name, key))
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
        private.has_kernel_for_key(overload.name(), key)
    except RuntimeError:
        return False
    if slot in private.python_kernels:
        return False
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(name, hidden_from_dynamo(kernel), key)
    private.python_kernels.discard(slot)  # or torch would refuse the next package that wants it
    overload._dispatch_cache.clear()  # torch.compile's dispatcher never sees a change by itself
    return True


def call_kernel(overload: Any, key: str, arguments: tuple[Any, ...]) -> Any:
    if not has_torch_function(arguments):
        return overload._op_dk(_parse_key(key), *arguments)
    # A function mode, such as `with torch.device(...)`, would dispatch the call from the top.
    with private.function_modes_off():
        return overload._op_dk(_parse_key(key), *arguments)


def call_device_kernel(overload: Any, arguments: tuple[Any, ...]) -> Any:
    """Goes on from ``BackendSelect`` as if that had no kernel."""
    each = [private.keys_of(tensor) for tensor in arguments if isinstance(tensor, torch.Tensor)]
    keys = functools.reduce(operator.or_, each) & _BELOW_BACKEND_SELECT
    with private.function_modes_off():
        return old_torch.redispatch(overload, keys, arguments)
