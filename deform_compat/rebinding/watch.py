"""Finds the code that we may take over, in whatever module it lies.

This module loads before torch does. So it imports the modules that change a function, which need
torch, only once it has found one.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from types import FunctionType

from deform_compat.names import ENTRY_POINTS, OTHER_ENTRY_POINTS
from deform_compat.process import deformable_code, importers, modules
from deform_compat.process.failures import warn
from deform_compat.process.import_hook import Undo, supply, when_imported, whenever_matched
from deform_compat.process.modules import Namespace
from deform_compat.rebinding import hooks, sources
from deform_compat.settings import state

_armed: list[_Watch] = []


def arm_for_fast() -> Undo:
    return _AttentionWatch().arm()


def arm_for_extensions() -> Undo:
    return _AutogradFunctionWatch().arm()


def look_at_the_script() -> None:
    """The script may have defined more functions since the watches were armed."""
    for watch in _armed:
        watch.on_module("__main__")


class _Watch:
    """The hooks that both watches need. A subclass says what to do with the code that they find."""

    def __init__(self) -> None:
        self.undo = ExitStack()

    def base_class(self) -> type:
        """The class of torch whose new subclasses are looked at."""
        raise NotImplementedError

    def start(self) -> None:
        """Adds its own hooks, and looks at the code that was loaded before it was armed."""
        raise NotImplementedError

    def look_at_module(self, namespace: Namespace) -> None:
        raise NotImplementedError

    def look_at_class(self, new_class: type, namespace: Namespace) -> None:
        """``namespace`` holds the globals of the code that is defining the class."""
        raise NotImplementedError

    def arm(self) -> Undo:
        _armed.append(self)
        self.undo.callback(when_imported("torch", self._watch_new_classes))
        self.start()
        return self._disarm

    def on_module(self, name: str) -> None:
        namespace = modules.globals_of(sys.modules.get(name))
        self.safely(name, partial(self.look_at_module, namespace))

    def safely(self, subject: object, look: Callable[[], None]) -> None:
        """A hook runs inside someone else's import, class or call, which must not fail for us."""
        if self not in _armed:  # Some hooks cannot be withdrawn, and may fire after the undo.
            return
        try:
            look()
        except Exception as error:
            warn(f"could not patch {subject}: {type(error).__name__}: {error}")

    def _on_class(self, new_class: type) -> None:
        namespace = _globals_of_its_methods(new_class)
        if namespace is None:
            return
        module_name = str(namespace.get("__name__"))
        if importers.is_never_touched(module_name):
            return
        self.safely(module_name, partial(self.look_at_class, new_class, namespace))

    def _watch_new_classes(self) -> None:
        hooks.after_subclassing(self.base_class(), self._on_class, self.undo)

    def _disarm(self) -> None:
        _armed.remove(self)
        self.undo.close()


class _AttentionWatch(_Watch):
    """Finds the PyTorch copies of attention, by their names."""

    def base_class(self) -> type:
        layer_class: type = sys.modules["torch.nn"].Module
        return layer_class

    def start(self) -> None:
        # A module may have a copy and no class, so only its source can tell that it needs a look.
        self.undo.callback(supply(sources.SourceReader()))
        self.undo.callback(whenever_matched(sources.is_flagged, self.on_module))
        for namespace in modules.all_globals():
            self.safely(namespace.get("__name__"), partial(self.look_at_module, namespace))
            spec = namespace.get("__spec__")
            if spec is not None and hooks.is_loading(spec) and sources.has_a_known_name(spec):
                hooks.after_loading(spec, self.on_module)

    def look_at_module(self, namespace: Namespace) -> None:
        for name, function in deformable_code.attention_copies(namespace):
            from deform_compat.rebinding import attention

            attention.rebind(name, function, self.undo)

    def look_at_class(self, new_class: type, namespace: Namespace) -> None:
        is_flagged = sources.is_flagged(str(namespace.get("__name__")))
        if is_flagged and hooks.is_loading(namespace.get("__spec__")):
            return  # The whole module will be looked at when it has loaded.
        self.look_at_module(namespace)
        # The class may have a copy as its method, and is not among the globals yet.
        self.look_at_module({new_class.__name__: new_class})


class _AutogradFunctionWatch(_Watch):
    """Finds the autograd functions that call an extension."""

    def base_class(self) -> type:
        function_class: type = sys.modules["torch.autograd"].Function
        return function_class

    def start(self) -> None:
        specs = [namespace.get("__spec__") for namespace in modules.all_globals()]
        # One of these has called ``patch()``, and may run a model before it has finished loading.
        self._already_loading = {
            spec.name for spec in specs if spec is not None and hooks.is_loading(spec)
        }
        self.safely("the loaded code", lambda: self._rebind(deformable_code.autograd_functions()))
        state.on_extension_forward = self._on_extension_forward
        self.undo.callback(setattr, state, "on_extension_forward", None)

    def look_at_module(self, namespace: Namespace) -> None:
        # Python lists the subclasses of autograd.Function, so no module needs to be searched.
        # Another module's function may have waited for an extension that this one has imported.
        for function in deformable_code.autograd_functions():
            is_its_own = function.__module__ == namespace.get("__name__")
            if is_its_own or _names_an_entry_point(function):
                self._rebind([function])

    def look_at_class(self, new_class: type, namespace: Namespace) -> None:
        spec = namespace.get("__spec__")
        if spec is not None and hooks.is_loading(spec) and _names_an_entry_point(new_class):
            # The rest of the module may import the extension, or give ``apply`` a name.
            hooks.after_loading(spec, self.on_module)
            if spec.name not in self._already_loading:
                return
        self._rebind([new_class])

    def _rebind(self, functions: Sequence[type]) -> None:
        for function in functions:
            if _names_an_entry_point(function) or _calls_a_supplied_forward(function):
                from deform_compat.rebinding import autograd_functions

                autograd_functions.rebind(function, self.undo)

    def _on_extension_forward(self) -> None:
        self.safely("an autograd function", self._rebind_the_caller)

    def _rebind_the_caller(self) -> None:
        from deform_compat.rebinding import autograd_functions

        autograd_functions.rebind_the_caller(self.undo)


def _names_an_entry_point(function: type) -> bool:
    return deformable_code.calls_an_entry_point(function, (*ENTRY_POINTS, *OTHER_ENTRY_POINTS))


def _calls_a_supplied_forward(function: type) -> bool:
    """This test is the slower one, so it is not repeated for every function after each import."""
    forward = modules.unwrapped(deformable_code.methods_of(function).get("forward"))
    if forward is None or not deformable_code.calls_ours(forward):
        return False
    from deform_compat.rebinding import supplied_calls

    return supplied_calls.calls_a_forward(forward)


def _globals_of_its_methods(new_class: type) -> Namespace | None:
    """The code of a notebook may have globals that belong to no module in ``sys.modules``."""
    for name in ("forward", "__init__"):
        method = vars(new_class).get(name)
        if type(method) is staticmethod:
            method = method.__func__
        method = modules.unwrapped(method)
        if type(method) is FunctionType:
            return method.__globals__
    return None
