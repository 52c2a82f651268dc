"""The errors for operators of an extension that we do not have."""

from collections.abc import Callable
from typing import NoReturn


def unsupported(what: str, module: str = "mmcv._ext") -> NotImplementedError:
    return NotImplementedError(
        f"{what} needs the real compiled extension, so build {module}. The module in its place is "
        f"deform_compat's stand-in, which covers the deformable operators and a few others."
    )


def refusing(module: str, name: str) -> Callable[..., NoReturn]:
    """A function that can be imported, and raises when called."""
    if name.startswith("_"):  # Python and its tools ask for names such as ``__path__``.
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise unsupported(f"The operator {name}", module)

    return refuse
