"""Puts the table in force when torch is imported, and undoes that. It imports no torch."""

from __future__ import annotations

import functools
from contextlib import ExitStack

from deform_compat.names import AUTO
from deform_compat.process.failures import warn
from deform_compat.process.import_hook import when_imported
from deform_compat.settings import state

# Huawei's module does the same job for Ascend, and for good. The import of mx_driving loads it too.
_RIVAL = "torch_npu.contrib.transfer_to_npu"

_name_in_force: str | None = None
_undo = ExitStack()


def send_to(name: str | None) -> None:
    """``name`` is the setting's value. None leaves torch as it was."""
    global _name_in_force
    if name == _name_in_force:
        return
    _undo.close()
    _name_in_force = name
    if name is not None:
        _undo.callback(when_imported("torch", functools.partial(_start, name)))


def note(outcome: str) -> None:
    """Tells the report what became of the setting."""
    state.findings["CUDA"] = {outcome}


def _start(name: str) -> None:
    from deform_compat.cuda_as import target, wrapping

    if name == AUTO and target.cuda_works():
        note("left: it works here")
        return
    target.choose(name, on_found=lambda device: note(f"sent to {device}"))
    wrapped = _undo.enter_context(ExitStack())
    try:
        wrapping.wrap_all(name, wrapped)
    except BaseException:
        wrapped.close()
        raise
    _undo.callback(when_imported(_RIVAL, functools.partial(_stand_down, wrapped)))


def _stand_down(wrapped: ExitStack) -> None:
    wrapped.close()
    note(f"left to {_RIVAL}")
    warn(f"cuda_as stands down, since {_RIVAL} is loaded and sends CUDA's work to the NPU itself")
