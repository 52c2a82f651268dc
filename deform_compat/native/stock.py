"""Finds and calls torchvision's own kernels, whether or not the patch stands in front of them."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from deform_compat.core.calls import ConvCall
from deform_compat.core.torch_state import call_kernel, has_registered_kernel

FORWARD, BACKWARD = "deform_conv2d", "_deform_conv2d_backward"

# The (operator, dispatch key) slots that were empty until the patch filled them.
filled_by_patch: set[tuple[str, str]] = set()
# Slots that torchvision's library filled, which is never unloaded.
_built_in: set[tuple[str, str]] = set()
# Set by the rescue: why torchvision's compiled kernels must not be called.
unusable: str | None = None
# Whether a call of torchvision's operator reaches our routing.
rerouted = False


@functools.cache
def import_error() -> str | None:
    """Loads torchvision, which registers the operators, and says why if that fails."""
    try:
        importlib.import_module("torchvision")
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def has_kernel(operator: str, key: str) -> bool:
    if (operator, key) in _built_in:
        return True
    if (operator, key) in filled_by_patch:
        return False
    found = has_registered_kernel(f"torchvision::{operator}", key)
    if found and key == "CPU":
        _built_in.add((operator, key))
    return found


@functools.cache
def overload(operator: str) -> Any:
    return getattr(torch.ops.torchvision, operator).default


def run(operator: str, key: str, *arguments: Any) -> Any:
    """Goes straight to the kernel under one dispatch key."""
    return call_kernel(overload(operator), key, arguments)


def operator_arguments(call: ConvCall) -> tuple[Any, ...]:
    """The operator has its own order, and takes stand-ins for a missing mask and bias."""
    input, window = call.input, call.window
    mask: Tensor = input.new_zeros((input.shape[0], 1)) if call.mask is None else call.mask
    bias: Tensor = input.new_zeros((call.weight.shape[0],)) if call.bias is None else call.bias
    return (
        *(input, call.weight, call.offset, mask, bias),
        *window.stride,
        *window.padding,
        *window.dilation,
        *(call.groups, call.offset_groups, call.mask is not None),
    )
