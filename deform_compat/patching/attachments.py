"""All that the patch attaches to the process, and how it is detached. It imports no torch.

An attachment is a function that attaches something and returns its undo. There are three groups:

    update_watches          what follows the program's imports, and needs no torch
    wait_for_torchvision    the auto-patch's wait for the third group
    attach_to_torchvision   what leads torchvision's function and operator to us

switch.py calls these under its lock after every change, and each may be called again and again.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack

from deform_compat.cuda_as import switch as cuda_as
from deform_compat.extensions import builds, finder, removed_names
from deform_compat.names import OUTLAST, foreign
from deform_compat.patching import rescue
from deform_compat.process.import_hook import Undo, when_imported, whenever_matched
from deform_compat.rebinding import watch
from deform_compat.settings import state
from deform_compat.settings.state import Settings

_Attachment = Callable[[], Undo]

_undo_of: dict[_Attachment, Undo] = {}  # It has the attachments that are on.
_waiting = ExitStack()  # It cancels the wait for torchvision.


def update_watches(settings: Settings | None) -> None:
    """Attaches what the settings need, and detaches the rest. None means that the patch is off."""
    extensions = settings is not None and settings.extensions
    fast = settings is not None and settings.fast
    _set(finder.arm, on=extensions)  # It supplies missing extensions, and guards real ones.
    _set(builds.arm, on=extensions)  # It stands in for an extension whose build fails.
    _set(removed_names.arm, on=extensions)  # It supplies names that torchvision has removed.
    _set(watch.arm_for_extensions, on=extensions)  # It rebinds autograd functions.
    _set(watch.arm_for_fast, on=fast)  # It rebinds copies of attention.
    watch.look_at_the_script()
    _set(_outlast_rivals, on=settings is not None)
    cuda_as.send_to(None if settings is None else settings.cuda_as)


def wait_for_torchvision(then: Callable[[], None]) -> None:
    """Calls ``then()`` once torchvision is imported, and rescues that import if it needs it."""
    _waiting.callback(rescue.watch())
    _waiting.callback(when_imported("torchvision", then))


def attach_to_torchvision() -> None:
    _waiting.close()
    _set(_take_over_the_operator, on=True)
    _take_the_functions_place(permanent=False)


def detach_from_torchvision() -> None:
    _waiting.close()
    _set(_take_over_the_operator, on=False)
    # This is done even if the patch was off already, since a mock may have put our function back.
    # If the module is not loaded, nothing was ever swapped, and loading it would import torch.
    if "deform_compat.patching.function_swap" in sys.modules:
        from deform_compat.patching import function_swap

        function_swap.give_back()


def _set(attachment: _Attachment, on: bool) -> None:
    if on and attachment not in _undo_of:
        _undo_of[attachment] = attachment()
    elif not on and attachment in _undo_of:
        undo = _undo_of.pop(attachment)
        undo()


def _take_over_the_operator() -> Undo:
    from deform_compat.dispatch import flops
    from deform_compat.export import hooks
    from deform_compat.patching import operator_kernels

    with ExitStack() as undo:  # A failure half way undoes the steps before it.
        operator_kernels.register()  # The kernels stay for good, and obey ``state.installed``.
        rescue.let_deform_conv_through(undo)
        flops.count_torchvisions(undo)
        hooks.install(undo)
        state.installed = True
        undo.callback(setattr, state, "installed", False)
        return undo.pop_all().close


def _take_the_functions_place(permanent: bool) -> None:
    from deform_compat.patching import function_swap

    function_swap.take_place(permanent)


def _outlast_rivals() -> Undo:
    """A rival is a package whose import replaces torchvision's function, as ours does."""
    rivals = [row.module for row in foreign(OUTLAST)]

    def take_the_place_back(rival: str) -> None:
        if state.installed:
            _take_the_functions_place(permanent=True)

    return whenever_matched(lambda name: name in rivals, take_the_place_back)
