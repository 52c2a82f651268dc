"""Finds all that an object holds, and tells a model's own state from that of the process."""

from __future__ import annotations

import copyreg
import sys
from collections import deque
from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

from torch import Tensor, nn

Item = tuple[object, object]  # A key and its value, as ``dict.items`` and ``enumerate`` give them.

_PLAIN_TYPES = (type(None), bool, int, float, str)  # They hold nothing, and cannot change.

# These packages' objects, such as loggers and process groups, belong to the process and not to the
# model. Python 3.9 has no list of its standard library.
_LIBRARIES = {"builtins", "logging", "numpy", "torch", *getattr(sys, "stdlib_module_names", ())}
# These modules' wrappers must agree with C++ objects and other ranks, which cannot be put back.
_DISTRIBUTED_MODULES = ("torch.nn.parallel", "torch.distributed")


class Found(NamedTuple):
    path: str  # The keys and attributes that lead to it, such as "input.args.0".
    value: object


def reachable(root: object, path: str, seen: dict[int, object]) -> Iterator[Found]:
    """``root``, and all that it holds in containers and attributes, nearest first.

    It skips what is in ``seen``, and adds the rest. That maps ids to their objects, which keeps
    the objects alive, so that no id is used again.
    """
    pending = deque([Found(path, root)])
    while pending:
        found = pending.popleft()
        if id(found.value) in seen or type(found.value) in _PLAIN_TYPES:
            continue
        seen[id(found.value)] = found.value
        yield found
        for key, part in _parts_of(found.value):
            pending.append(Found(f"{found.path}.{key}", part))


def _parts_of(value: object) -> Iterator[Item]:
    if isinstance(value, dict):
        yield from dict.items(value)  # A subclass's own ``items`` might compute or hide values.
    elif isinstance(value, (list, tuple, deque, set)):
        yield from enumerate(value)
    if has_own_state(value):
        yield from attributes_of(value).items()
    if isinstance(value, nn.Module):  # A scripted module keeps these in C++, not in attributes.
        yield from value.named_children()
        yield from value.named_parameters(recurse=False)
        yield from value.named_buffers(recurse=False)


def has_own_state(value: object) -> bool:
    """Whether its attributes are a part of the model, which we look into and put back."""
    if isinstance(value, (type, ModuleType, Tensor)):
        return False
    module = str(type(value).__module__)
    if module.startswith(_DISTRIBUTED_MODULES):
        return False
    if isinstance(value, (nn.Module, SimpleNamespace)) or module.startswith("torch.optim"):
        return True
    package = module.split(".")[0]
    return package not in _LIBRARIES


def attributes_of(value: object) -> dict[str, object]:
    """A new dict of its attributes, with those in slots."""
    slots = {name: getattr(value, name) for name in slots_of(value) if hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **slots}


def slots_of(value: object) -> list[str]:
    # This is how pickle finds them. It covers base classes and mangled names.
    names: list[str] = copyreg._slotnames(type(value))  # type: ignore[attr-defined]
    return names
