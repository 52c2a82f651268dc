"""Hooks for two events that no import finder sees. This module imports no torch."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from typing import Any

from deform_compat.process import modules

# importlib sets this attribute of a spec to True while the module runs, and then to False.
_IS_LOADING = "_initializing"


def after_subclassing(base: Any, callback: Callable[[type], None], undo: ExitStack) -> None:
    """Calls ``callback`` with each new subclass of one of torch's classes, until the undo.

    The hook keeps no reference to a subclass, and does not run when an instance is made or called.
    """
    earlier_hook = vars(base).get("__init_subclass__")

    def __init_subclass__(cls: Any, /, **options: object) -> None:
        if earlier_hook is None:
            super(base, cls).__init_subclass__(**options)
        else:
            bound_to_the_subclass = earlier_hook.__get__(None, cls)
            bound_to_the_subclass(**options)
        callback(cls)

    hook = classmethod(__init_subclass__)
    base.__init_subclass__ = hook
    undo.callback(modules.restore_in_class, base, "__init_subclass__", hook, earlier_hook)


def is_loading(spec: object) -> bool:
    """Whether the module with this ``__spec__`` has begun to run and has not finished."""
    return isinstance(spec, ModuleSpec) and bool(vars(spec).get(_IS_LOADING))


def after_loading(spec: ModuleSpec, callback: Callable[[str], None]) -> None:
    """Calls ``callback`` with the name of a module that is loading now, once it has finished.

    Such a module may have called ``patch()`` itself, or woken the auto-patch by importing torch.
    It is too late to wrap its loader. So its spec gets a subclass that notices when importlib marks
    the end of the load, and that then gives the spec its own class back.
    """
    own_class = type(spec)

    def set_attribute(self: ModuleSpec, name: str, value: object) -> None:
        if name == _IS_LOADING:
            object.__setattr__(self, "__class__", own_class)
            callback(self.name)
        own_class.__setattr__(self, name, value)

    watching_class = type("ModuleSpec", (own_class,), {"__setattr__": set_attribute})
    object.__setattr__(spec, "__class__", watching_class)
