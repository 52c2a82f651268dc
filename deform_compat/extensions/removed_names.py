"""Supplies names that torchvision has removed, and that projects of their time still import.

What is hooked: the import of each module in the first table, and the ``__getattr__`` of each module
in the second. Both come into play only where the installed torchvision lacks the name.
When: ``patch(extensions=True)`` calls ``arm``. Nothing is imported until a name is needed.
The undo: the hooks and the supplied modules go. Whoever has imported a name keeps it.

A program that probes for a name has its own way without it, and may take a yes to mean an old
torchvision. So a probe gets the answer that it would get without us (process/probes.py).
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

from deform_compat.process import modules
from deform_compat.process.import_hook import Undo, find_elsewhere, supply, whenever_matched
from deform_compat.settings import state

# Each module that was renamed, and its name today.
_MODULES = {
    "torchvision.models.utils": "torchvision._internally_replaced_utils",
    "torchvision.transforms.functional_pil": "torchvision.transforms._functional_pil",
    "torchvision.transforms.functional_tensor": "torchvision.transforms._functional_tensor",
}
# Each attribute that is gone, and what stands in for it in empty_tensors.py.
_ATTRIBUTES = {
    "torchvision.ops._new_empty_tensor": "new_empty_tensor",
    "torchvision.ops.misc._NewEmptyTensorOp": "NewEmptyTensorOp",
    "torchvision.ops.misc._new_empty_tensor": "new_empty_tensor",
    "torchvision.ops.misc._output_size": "output_size",
}
_OWNERS = {name.rpartition(".")[0] for name in _ATTRIBUTES}


def arm() -> Undo:
    undo = ExitStack()
    undo.callback(supply(_RenamedModules(undo)))
    undo.callback(whenever_matched(_OWNERS.__contains__, lambda name: _hook_attributes(name, undo)))
    return undo.close


class _RenamedModules:
    """Finds and loads a module under its old name."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo

    def find_spec(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        if name not in _MODULES or find_elsewhere(name, path) is not None:
            return None
        from deform_compat.process import probes

        if probes.is_probing_a_module():
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """None asks for an ordinary module."""

    def exec_module(self, module: ModuleType) -> None:
        for name, value in vars(import_module(_MODULES[module.__name__])).items():
            if not name.startswith("__"):
                setattr(module, name, value)
        self._undo.callback(_withdraw, module)
        _note(module.__name__)


def _withdraw(module: ModuleType) -> None:
    package, _, last_part = module.__name__.rpartition(".")
    _remove(modules.globals_of(sys.modules.get(package)), last_part, module)
    _remove(sys.modules, module.__name__, module)


def _hook_attributes(owner: str, undo: ExitStack) -> None:
    namespace = modules.globals_of(sys.modules[owner])
    if "__getattr__" in namespace:  # Someone else answers for the names that it lacks.
        return

    def __getattr__(attribute: str) -> object:
        name = f"{owner}.{attribute}"
        if name in _ATTRIBUTES:
            from deform_compat.process import probes

            if not probes.is_probing_an_attribute(sys._getframe(1)):
                from deform_compat.extensions import empty_tensors

                _note(name)
                return getattr(empty_tensors, _ATTRIBUTES[name])
        raise AttributeError(f"module {owner!r} has no attribute {attribute!r}")

    namespace["__getattr__"] = __getattr__
    undo.callback(_remove, namespace, "__getattr__", __getattr__)


def _remove(namespace: modules.Namespace, name: str, ours: object) -> None:
    """If someone else has replaced ours since, theirs stays."""
    if namespace.get(name) is ours:
        del namespace[name]


def _note(name: str) -> None:
    state.findings[name] = {"supplied, since torchvision has removed it"}
