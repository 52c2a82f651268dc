"""Puts a model back as it was, so that each run starts alike and the user's is left unchanged."""

from __future__ import annotations

import copyreg
import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deform_compat.core import torch_state
from deform_compat.core.device import device_named
from deform_compat.core.private import function_modes_off

# Their objects, such as loggers and process groups, belong to the process and not to the model.
_LIBRARIES = {"builtins", "logging", "numpy", "torch", *getattr(sys, "stdlib_module_names", ())}
# Their wrappers' attributes must agree with C++ objects and other ranks, which cannot be put back.
_IN_STEP_WITH_OTHERS = ("torch.nn.parallel", "torch.distributed")


def reachable(root: object, path: str, seen: dict[int, object]) -> Iterator[tuple[str, Any]]:
    """``root``, and all that it holds in containers and attributes. ``seen`` ones are left out."""
    pending = deque([(path, root)])
    while pending:
        path, value = pending.popleft()
        if id(value) not in seen and type(value) not in (type(None), bool, int, float, str):
            seen[id(value)] = value
            yield path, value
            pending.extend((f"{path}.{key}", part) for key, part in _parts_of(value))


def _parts_of(value: Any) -> Iterator[tuple[object, object]]:
    if isinstance(value, dict):
        yield from dict.items(value)
    elif isinstance(value, (list, tuple, deque, set)):
        yield from enumerate(value)
    if _has_own_state(value):
        yield from _attributes_of(value).items()
    if isinstance(value, nn.Module):  # a scripted one keeps these in C++
        yield from value.named_children()
        yield from value.named_parameters(recurse=False)
        yield from value.named_buffers(recurse=False)


def _has_own_state(value: object) -> bool:
    if isinstance(value, (type, ModuleType, Tensor)):
        return False
    home = str(type(value).__module__)
    if home.startswith(_IN_STEP_WITH_OTHERS):
        return False
    is_a_librarys = home.partition(".")[0] in _LIBRARIES and not home.startswith("torch.optim")
    return isinstance(value, (nn.Module, SimpleNamespace)) or not is_a_librarys


def _attributes_of(value: object) -> dict[str, object]:
    slots = {name: getattr(value, name) for name in _slots_of(value) if hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **slots}


def _slots_of(value: object) -> list[str]:
    return copyreg._slotnames(type(value))  # type: ignore[attr-defined, no-any-return]


class Snapshot(ExitStack):
    """Restores the global random states when it closes, and whatever it was told to ``keep``."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[int, object] = {}
        self._devices: set[torch.device] = set()
        self.callback(torch.set_rng_state, torch.get_rng_state())
        self.callback(random.setstate, random.getstate())
        self.callback(np.random.set_state, np.random.get_state())

    def keep(self, root: object) -> Iterator[tuple[str, nn.Module]]:
        """Gives the modules that are new to it. Until it closes, no tensor has an old ``grad``."""
        for path, value in list(reachable(root, "", self._seen)):
            self._keep_contents(value)
            if _has_own_state(value):
                self.callback(_restore_attributes, value, type(value), _attributes_of(value))
            if isinstance(value, nn.Module):
                yield path, value

    def _keep_contents(self, value: Any) -> None:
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
        elif type(value) is random.Random:
            self.callback(value.setstate, value.getstate())

    def _keep_tensor(self, tensor: Tensor) -> None:
        if tensor.is_leaf and tensor.requires_grad:
            self.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None
        data = _data_of(tensor)
        is_dense = data.layout == torch.strided and not (data.is_nested or data.is_quantized)
        if is_dense and torch_state.is_ordinary(data) and not torch_state.missing_bytes(data):
            self.callback(_restore_tensor, tensor, type(tensor), data.to("cpu", copy=True))
        if data.device not in self._devices:
            self._devices.add(data.device)
            if hasattr(module := device_named(data.device.type).module, "set_rng_state"):
                self.callback(module.set_rng_state, module.get_rng_state(data.device), data.device)


def _data_of(tensor: Tensor) -> Tensor:
    with function_modes_off():  # a lazy parameter would refuse
        return tensor.data


def _restore_tensor(tensor: Tensor, kind: type, values: Tensor) -> None:
    """Through ``data``, so that a graph which the user holds stays usable."""
    data = _data_of(tensor)
    with torch.inference_mode(data.is_inference()):
        if (data.shape, data.dtype) != (values.shape, values.dtype):
            tensor.data = values.to(data.device)
        elif not torch.allclose(data.cpu(), values, rtol=0, atol=0, equal_nan=True):
            data.copy_(values)
    if type(tensor) is not kind:  # a lazy parameter has been made real
        tensor.__class__ = kind


def _restore_attributes(value: object, kind: type, attributes: dict[str, object]) -> None:
    if type(value) is not kind:  # a lazy layer has become an ordinary one
        object.__setattr__(value, "__class__", kind)
    slots = _slots_of(value)
    for name in slots:
        if name in attributes:
            object.__setattr__(value, name, attributes[name])
        elif hasattr(value, name):
            object.__delattr__(value, name)
    if hasattr(value, "__dict__"):
        _restore_dict(vars(value), {k: one for k, one in attributes.items() if k not in slots})


def _restore_dict(mapping: dict[Any, Any], items: dict[Any, Any]) -> None:
    now = dict(dict.items(mapping))
    if not (_are_same(list(now), list(items)) and _are_same([*now.values()], [*items.values()])):
        mapping.clear()
        mapping.update(items)


def _restore_members(container: Any, members: list[object]) -> None:
    if not _are_same(list(container), members):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(members)


def _are_same(first: list[object], second: list[object]) -> bool:
    return len(first) == len(second) and all(one is other for one, other in zip(first, second))
