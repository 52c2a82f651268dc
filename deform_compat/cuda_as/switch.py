"""Puts the table in force when torch is imported, and undoes that. It imports no torch."""

from __future__ import annotations

import functools
from contextlib import ExitStack

from deform_compat.names import AUTO
from deform_compat.process.failures import warn
from deform_compat.process.import_hook import when_imported

# Huawei's module does the same job for Ascend, and for good. The import of mx_driving loads it too.
_RIVAL = "torch_npu.contrib.transfer_to_npu"

_name_in_force: str | None = None
_undo = ExitStack()  # It ends the waits for imports, and takes the wrappers off.


def send_to(name: str | None) -> None:
    """``name`` is the setting's value. None leaves torch as it was."""
    global _name_in_force
    if name == _name_in_force:
        return
    _undo.close()
    _name_in_force = name
    if name is not None:
        _undo.callback(when_imported("torch", functools.partial(_start, name)))


def _start(name: str) -> None:
    from deform_compat.cuda_as import target, wrapping

    if name == AUTO and target.cuda_works():
        target.tell_the_report("left: it works here")
        return
    target.choose(name)
    unwrap = wrapping.wrap_all(name)
    _undo.callback(unwrap)

    def stand_down() -> None:
        unwrap()
        target.tell_the_report(f"left to {_RIVAL}")
        warn(f"cuda_as stands down, since {_RIVAL} is loaded and does the same job")

    _undo.callback(when_imported(_RIVAL, stand_down))
