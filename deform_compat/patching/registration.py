"""Registers our operator kernels with torch's dispatcher, and removes them again.

The forward and backward go under ``BackendSelect``, which every call passes just before its
device's kernel. So one registration serves all devices, and torchvision's kernels stay in their
slots, where the native back end calls them and where a device may still add its own later.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from deform_compat.core.torch_state import hidden_from_dynamo
from deform_compat.native import stock
from deform_compat.patching import operator_kernels

_DEVICE_KEYS = ("CPU", "CUDA", "PrivateUse1", "MPS", "XPU", "XLA", "HPU", "MTIA", "Lazy")


def register_kernels(undo: ExitStack) -> None:
    registry = _Registry()
    undo.callback(registry.remove)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        registry.add(stock.FORWARD, "BackendSelect", operator_kernels.forward)
        registry.add(stock.BACKWARD, "BackendSelect", operator_kernels.backward)
        for device in _DEVICE_KEYS:
            if _is_dispatch_key(f"Autocast{device}"):
                registry.add(stock.FORWARD, f"Autocast{device}", operator_kernels.autocast)
            if _is_dispatch_key(f"Autograd{device}"):
                registry.add(stock.FORWARD, f"Autograd{device}", operator_kernels.autograd)
    stock.rerouted = True
    _forget_python_dispatch()


def _is_dispatch_key(name: str) -> bool:
    try:
        torch._C._dispatch_has_kernel_for_dispatch_key("aten::add.Tensor", name)  # type: ignore[arg-type]
    except RuntimeError:
        return False
    return True


def _forget_python_dispatch() -> None:
    """torch.compile's dispatcher caches which key serves a call, and never sees a change."""
    for operator in (stock.FORWARD, stock.BACKWARD):
        stock.overload(operator)._dispatch_cache.clear()


class _Registry:
    def __init__(self) -> None:
        self._library: Any = torch.library.Library("torchvision", "IMPL")

    def add(self, operator: str, key: str, kernel: Callable[..., Any]) -> None:
        # Under a dispatch mode torch runs the last Python kernel that a slot was given, even one
        # since removed. So those of others, such as torchvision's CUDA autocast rule, must stay.
        if f"torchvision/{operator}/{key}" in torch.library._impls:
            return
        if not stock.has_kernel(operator, key):
            stock.filled_by_patch.add((operator, key))
        self._library.impl(operator, hidden_from_dynamo(kernel), key)

    def remove(self) -> None:
        stock.rerouted = False
        if hasattr(self._library, "_destroy"):
            self._library._destroy()
        # Its finalizer would later make torch forget the slots of a newer patch.
        torch.library._impls.difference_update(self._library._op_impls)
        self._library._op_impls.clear()
        self._library = None  # old versions unregister when the library is dropped
        stock.filled_by_patch.clear()
        _forget_python_dispatch()
