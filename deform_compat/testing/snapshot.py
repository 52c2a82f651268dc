"""Puts a model back as it was, so that each run starts alike and the user's is left unchanged."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Collection
from contextlib import ExitStack
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from deform_compat.core import tensor_kinds
from deform_compat.core.device import device_named
from deform_compat.core.private import function_modes_off
from deform_compat.testing.reachable import attributes_of, has_own_state, reachable, slots_of

_Key = TypeVar("_Key")


class Snapshot(ExitStack):
    """When it closes, it restores the global random states and all that it was told to ``keep``."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[int, object] = {}
        self._devices: set[torch.device] = set()  # Those whose random state is kept.
        self.callback(torch.set_rng_state, torch.get_rng_state())
        self.callback(random.setstate, random.getstate())
        self.callback(np.random.set_state, np.random.get_state())

    def keep(self, root: object) -> list[tuple[str, nn.Module]]:
        """Keeps the state of ``root`` and of all that it holds. Their ``grad`` is None meanwhile.

        Like ``named_modules``, it gives the modules with their paths, but only those that are new.
        """
        modules = []
        # The walk ends before anything is changed.
        for path, value in list(reachable(root, "", self._seen)):
            self._keep_contents(value)
            if has_own_state(value):
                self.callback(_restore_attributes, value, type(value), attributes_of(value))
            if isinstance(value, nn.Module):
                modules.append((path, value))
        return modules

    def _keep_contents(self, value: object) -> None:
        if isinstance(value, Tensor):
            self._keep_tensor(value)
        elif isinstance(value, dict):
            self.callback(_restore_dict, value, dict(dict.items(value)))
        elif isinstance(value, (list, deque, set)):
            self.callback(_restore_members, value, list(value))
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            self.callback(np.copyto, value, value.copy())
        elif isinstance(value, (torch.Generator, np.random.RandomState)):
            self.callback(value.set_state, value.get_state())  # type: ignore[arg-type]
        elif isinstance(value, np.random.Generator):
            self.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif type(value) is random.Random:  # Its subclass SystemRandom has no state.
            self.callback(value.setstate, value.getstate())

    def _keep_tensor(self, tensor: Tensor) -> None:
        if tensor.is_leaf and tensor.requires_grad:
            self.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None
        data = _data_of(tensor)
        if _can_be_copied(data):
            self.callback(_restore_tensor, tensor, type(tensor), data.to("cpu", copy=True))
        self._keep_random_state(data.device)

    def _keep_random_state(self, device: torch.device) -> None:
        if device in self._devices:
            return
        self._devices.add(device)
        module = device_named(device.type).module  # Such as torch.cuda.
        if hasattr(module, "set_rng_state"):
            self.callback(module.set_rng_state, module.get_rng_state(device), device)


def _data_of(tensor: Tensor) -> Tensor:
    with function_modes_off():  # A lazy parameter would refuse.
        return tensor.data


def _can_be_copied(data: Tensor) -> bool:
    if data.layout != torch.strided or data.is_nested or data.is_quantized:
        return False
    return tensor_kinds.is_ordinary(data) and not tensor_kinds.missing_bytes(data)


def _restore_tensor(tensor: Tensor, kept_class: type[Tensor], values: Tensor) -> None:
    """Writes through ``data``, so that a graph which the user holds stays usable."""
    data = _data_of(tensor)
    with torch.inference_mode(data.is_inference()):
        if data.shape != values.shape or data.dtype != values.dtype:
            tensor.data = values.to(data.device)
        elif not torch.allclose(data.cpu(), values, rtol=0, atol=0, equal_nan=True):
            data.copy_(values)
    if type(tensor) is not kept_class:  # A lazy parameter has been made real.
        tensor.__class__ = kept_class


def _restore_attributes(value: object, kept_class: type, attributes: dict[str, object]) -> None:
    """Goes through ``object``, since the class may be frozen or have a ``__setattr__``."""
    if type(value) is not kept_class:  # A lazy layer has become an ordinary one.
        object.__setattr__(value, "__class__", kept_class)
    slots = slots_of(value)
    for name in slots:
        if name in attributes:
            object.__setattr__(value, name, attributes[name])
        elif hasattr(value, name):
            object.__delattr__(value, name)
    if hasattr(value, "__dict__"):
        others = {name: attribute for name, attribute in attributes.items() if name not in slots}
        _restore_dict(vars(value), others)


# A container that has not changed is not written to, since its class may forbid that.


def _restore_dict(mapping: dict[_Key, object], kept: dict[_Key, object]) -> None:
    now = dict(dict.items(mapping))
    if _are_identical(now.keys(), kept.keys()) and _are_identical(now.values(), kept.values()):
        return
    mapping.clear()
    mapping.update(kept)


def _restore_members(
    container: list[object] | deque[object] | set[object], kept: list[object]
) -> None:
    if _are_identical(list(container), kept):
        return
    container.clear()
    if isinstance(container, set):
        container.update(kept)
    else:
        container.extend(kept)


def _are_identical(now: Collection[object], kept: Collection[object]) -> bool:
    return len(now) == len(kept) and all(new is old for new, old in zip(now, kept))
