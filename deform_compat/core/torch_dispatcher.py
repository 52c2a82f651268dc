"""Asks about, registers and calls the kernels in torch's dispatcher.

A *key* is the name of a dispatch key, such as "CPU". An operator has a *slot* for each key.
"""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.library import Library
from torch.overrides import has_torch_function

from deform_compat.core import old_torch, private
from deform_compat.core.torch_state import hidden_from_dynamo

if TYPE_CHECKING:
    from torch._ops import OpOverload

_BELOW_BACKEND_SELECT = private.keys_after(private.parse_key("BackendSelect"))
_KEYS_NOT_IN_CAPITALS = {"lazy": "Lazy", "meta": "Meta", "vulkan": "Vulkan"}  # By device type.
_parse_key = functools.cache(private.parse_key)


def dispatch_key(device_type: str) -> str:
    """The key of a device's own kernels."""
    if device_type == "cpu":
        return "CPU"
    if device_type == private.private_device_type():
        return "PrivateUse1"
    return _KEYS_NOT_IN_CAPITALS.get(device_type, device_type.upper())


def has_registered_kernel(name: str, key: str) -> bool:
    """Whether the operator of this name has a kernel in that slot. Fallbacks do not count."""
    try:
        return bool(private.has_kernel_for_key(name, key))
    except RuntimeError:  # The operator is not defined, or this torch lacks the key.
        return False


def _has_slot(overload: OpOverload, key: str) -> bool:
    try:
        private.has_kernel_for_key(overload.name(), key)
    except RuntimeError:  # This torch lacks the key.
        return False
    return True


def stand_in(
    library: Library, overload: OpOverload, key: str, kernel: Callable[..., object]
) -> bool:
    """Registers a kernel, unless this torch lacks the key or another Python kernel has the slot.

    Under a dispatch mode, torch runs the last Python kernel that a slot was given. So other
    people's Python kernels, such as torchvision's CUDA autocast rule, must stay.

    Returns:
        Whether it registered the kernel.
    """
    name = overload.overloadpacket.__name__
    slot = f"{library.ns}/{name}/{key}"
    if not _has_slot(overload, key) or slot in private.python_kernels:
        return False
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(name, hidden_from_dynamo(kernel), key)
    # torch would refuse the next package that wants a slot on this list.
    private.python_kernels.discard(slot)
    # The dispatcher that torch.compile uses never notices a new kernel by itself.
    overload._dispatch_cache.clear()
    return True


def call_kernel(overload: OpOverload, key: str, arguments: Sequence[object]) -> Any:
    """Calls the kernel in one slot, and returns whatever the operator does."""
    if not has_torch_function(arguments):
        return overload._op_dk(_parse_key(key), *arguments)
    # A function mode, such as `with torch.device(...)`, would dispatch the call from the top.
    with private.function_modes_off():
        return overload._op_dk(_parse_key(key), *arguments)


def call_device_kernel(overload: OpOverload, arguments: Sequence[object]) -> Any:
    """Goes on from ``BackendSelect`` as if that slot had no kernel."""
    tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    all_keys = functools.reduce(operator.or_, [private.keys_of(tensor) for tensor in tensors])
    with private.function_modes_off():
        return old_torch.redispatch(overload, all_keys & _BELOW_BACKEND_SELECT, arguments)
