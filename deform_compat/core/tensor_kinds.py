"""What kind of tensor is at hand, and whether a kernel can read it.

A lazy device's own tensors look like ``torch.func``'s wrappers, so several tests here ask about the
device too. ``traits`` runs on every call, and Dynamo traces much of the rest.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TypeVar

import torch
from torch import Tensor

from deform_compat.core import old_torch, private
from deform_compat.core.device import device_of
from deform_compat.core.torch_state import is_compiling, is_recording

_Value = TypeVar("_Value")

_ORDINARY_TYPES = (Tensor, torch.nn.Parameter)
_PYTHON = private.parse_key("Python")
_LEGACY_BATCHED = private.parse_key("Batched")
_FUNCTIONALIZE = private.parse_key("Functionalize")


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a kernel can read its memory. The dispatcher must first deal with other tensors."""
    if type(tensor) not in _ORDINARY_TYPES:
        return False
    if tensor.is_meta or tensor.is_neg() or tensor._is_zerotensor():
        return False
    return not private.is_wrapped(tensor) or device_of(tensor).is_lazy


def is_ordinary_eager(tensors: Iterable[Tensor | None]) -> bool:
    """Whether the tensors are ordinary memory and nothing is recording calls."""
    return not is_recording() and all(tensor is None or is_ordinary(tensor) for tensor in tensors)


@old_torch.reads_storage
def traits(tensor: Tensor | None) -> Hashable:
    """A key with all that validation and ``is_ordinary`` look at in one argument.

    The argument is not validated yet. For a tensor with no storage, this raises RuntimeError.
    """
    if tensor is None:
        return None
    if type(tensor) not in _ORDINARY_TYPES:
        return (type(tensor),)
    device = None if tensor.is_cpu else tensor.device  # ``device`` is slow to read.
    if device is not None and device_of(tensor).is_lazy:
        return tensor.shape, tensor.dtype, device  # To ask about its memory may crash the process.
    storage_bytes = tensor.untyped_storage().nbytes()
    has_no_memory = not tensor.data_ptr()
    return (
        tensor.shape,
        tensor.dtype,
        device,
        tensor.is_neg(),
        storage_bytes,
        has_no_memory,
        tensor.storage_offset(),
        tensor.stride(),
    )


@old_torch.reads_storage
def missing_bytes(tensor: Tensor) -> int:
    """How far a tensor reaches past its storage, as after FSDP or an offloader frees that."""
    if not tensor.is_cpu and (tensor.is_meta or device_of(tensor).is_lazy):
        return 0
    while private.is_wrapped(tensor):
        tensor = private.unwrapped(tensor)
    if type(tensor) not in _ORDINARY_TYPES and private.keys_of(tensor).has(_PYTHON):
        return 0  # It is a wrapper, whose contents are checked when they come to the operator.
    if tensor.numel() == 0 or tensor._is_zerotensor():
        return 0
    if tensor.is_contiguous():
        extent = tensor.numel()
    else:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        extent = last + 1
    needed = (int(tensor.storage_offset()) + extent) * tensor.element_size()
    try:
        return max(needed - tensor.untyped_storage().nbytes(), 0)
    except NotImplementedError:  # It is batched, or on a device that hides its memory.
        return 0


def is_batched(tensor: Tensor) -> bool:
    """Whether it is a gradient under ``vmap`` or ``is_grads_batched``."""
    if private.keys_of(tensor).has(_LEGACY_BATCHED):
        return True
    return private.is_wrapped(tensor) and not device_of(tensor).is_lazy


def is_unwrapped(tensor: Tensor) -> bool:
    """Whether it is the inside of a lazy device's wrapper, as a dispatcher kernel gets it.

    A write into a view of such a tensor is lost.
    """
    if tensor.is_cpu or not device_of(tensor).wraps_tensors:
        return False
    return not private.keys_of(tensor).has(_FUNCTIONALIZE)


def materialised(tensor: Tensor) -> Tensor:
    """For a dispatcher kernel: the tensor with no subclass, and with its values in its memory."""
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if type(tensor) not in _ORDINARY_TYPES:
        tensor = tensor.as_subclass(Tensor)
    return tensor.resolve_neg()


def viewable(value: _Value) -> _Value:
    """Inside ``inference_mode``, a lazy device cannot view a tensor that was made outside it.

    Such a tensor gets a copy, which there is only a node of a graph. Anything else is left alone.
    """
    if not isinstance(value, Tensor) or value.is_cpu or is_compiling():
        return value
    if not torch.is_inference_mode_enabled() or device_of(value).views_in_inference_mode:
        return value
    if value.is_inference():
        return value
    return value.clone()  # type: ignore[return-value]  # mypy cannot tell that _Value is Tensor.
