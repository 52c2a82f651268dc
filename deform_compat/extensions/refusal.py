"""For what an extension has and its stand-in lacks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"{what} needs the real compiled extension. This module is deform_compat's stand-in "
        f"for it, which covers the deformable convolutions."
    )


def refusing(what: str) -> Callable[..., NoReturn]:
    """A function that can be imported, and raises when it is called."""

    def refuse(*arguments: Any, **options: Any) -> NoReturn:
        raise unsupported(what)

    return refuse
