"""Takes the calls that a real build refuses for their device, and leaves it all the others."""

import functools
import inspect
import re
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from deform_compat.process.import_hook import one_line
from deform_compat.process.modules import loaded, restore
from deform_compat.settings import state

# What the extensions say. In a call that mixes devices, ours then raises its own error.
_REFUSAL = re.compile(
    r"not (implement(ed)?|supported) on (the )?cpu"
    r"|not compiled with gpu support"
    r"|implementation for device \S+ not found"
    r"|must be a (cuda|cpu) tensor",
    re.IGNORECASE,
)
# Those that a supplied module may have. Loading it to ask would import all of ours.
_ENTRY_POINT = re.compile(
    r"nms|(\w*deform|dcn|roi_align_(?!rotated)|sigmoid_focal)\w*(for|back)ward\w*"
)


def guard(module: ModuleType, supplied: ModuleSpec, undo: ExitStack) -> None:
    """Puts ``guarded`` around each of a real build's entry points."""
    ours = functools.cache(lambda: vars(loaded(supplied)))
    for name, real in list(vars(module).items()):
        if _ENTRY_POINT.fullmatch(name) and inspect.isroutine(real):
            load = functools.partial(lambda name: ours().get(name), name)
            function = guarded(f"{module.__name__}.{name}", real, load)
            setattr(module, name, functools.update_wrapper(function, real))
            undo.callback(restore, module, name, function, real)


def guarded(name: str, real: Callable[..., Any], load: Callable[[], Any]) -> Callable[..., Any]:
    """``load()`` gives our function, or None. A device is offered to ``real`` until it refuses."""
    taken: dict[str, Callable[..., Any]] = {}

    def function(*arguments: Any, **keywords: Any) -> Any:
        first = next(iter((*arguments, *keywords.values())), None)
        device = getattr(getattr(first, "device", None), "type", "")
        if device in taken:
            return taken[device](*arguments, **keywords)
        try:
            return real(*arguments, **keywords)
        except RuntimeError as error:
            if not _REFUSAL.search(str(error)) or (ours := load()) is None:
                raise
            refusal = one_line(error)
        result = ours(*arguments, **keywords)
        taken[device] = ours  # only now, since a bad call says nothing about the device
        note = f"{state.TAKEN} on {device}, where it refuses to run ({refusal})"
        state.findings.setdefault(name, set()).add(note)
        return result

    return function
