"""The errors for operators of an extension that we do not have."""

from collections.abc import Callable
from typing import NoReturn


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"{what} needs the real compiled extension. This module is deform_compat's stand-in "
        f"for it, which covers the deformable operators."
    )


def refusing(module: str, name: str) -> Callable[..., NoReturn]:
    """For a module's ``__getattr__``: a function that can be imported, and raises when called."""
    if name.startswith("_"):  # Python and its tools ask for names such as ``__path__``.
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    package = module.partition(".")[0]

    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise unsupported(f"{package}'s operator {name}")

    return refuse
