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


def _is_dispatch_key(name: str) -> bool:
    try:
        torch._C._dispatch_has_kernel_for_dispatch_key("aten::add.Tensor", name)  # type: ignore[arg-type]
    except RuntimeError:
        return False
    return True


class _Registry:
    def __init__(self) -> None:
        self._library: Any = torch.library.Library("torchvision", "IMPL")
        self._python_kernels_before = set(torch.library._impls)

    def add(self, operator: str, key: str, kernel: Callable[..., Any]) -> None:
        if not stock.has_kernel(operator, key):
            stock.filled_by_patch.add((operator, key))
        is_python = f"torchvision/{operator}/{key}" in self._python_kernels_before
        # Dynamo must not trace a kernel that runs between two of its graphs.
        opaque = torch._disable_dynamo(kernel)  # type: ignore[attr-defined]
        self._library.impl(operator, opaque, key, **({"allow_override": True} if is_python else {}))

    def remove(self) -> None:
        stock.rerouted = False
        # torch forgets every slot that we used, even those that torchvision filled from Python.
        shared = self._library._op_impls & self._python_kernels_before
        if hasattr(self._library, "_destroy"):
            self._library._destroy()
        self._library = None  # old versions unregister when the library is dropped
        torch.library._impls.update(shared)
        stock.filled_by_patch.clear()
