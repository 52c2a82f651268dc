"""The error for an operator of an extension that we do not have."""

from collections.abc import Callable
from typing import NoReturn


def refusing(module: str, name: str) -> Callable[..., NoReturn]:
    """A function that can be imported, and raises when called."""

    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise NotImplementedError(
            f"The operator {name} needs the real compiled extension, so build {module}. The module "
            f"in its place is deform_compat's stand-in, which covers the deformable operators and "
            f"a few others."
        )

    return refuse
