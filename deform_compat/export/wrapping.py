"""Wraps one of an exporter's private functions, until an undo."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from deform_compat.process.modules import restore


def wrap(module: Any, name: str, around: Callable[..., object], undo: ExitStack) -> None:
    """``around`` gets the original function, and then the arguments of each call."""
    original = getattr(module, name)
    is_attached = True

    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> object:
        return around(original, *args, **kwargs) if is_attached else original(*args, **kwargs)

    def detach() -> None:
        nonlocal is_attached
        is_attached = False  # If someone else has wrapped our wrapper, it goes on being called.
        restore(module, name, wrapper, original)

    setattr(module, name, wrapper)
    undo.callback(detach)
