"""Checks on what the extensions' signatures add to our operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

from torch import Tensor

from deform_compat.core.arguments import check_tensors
from deform_compat.core.calls import dtype_name
from deform_compat.core.torch_state import is_compiling, is_tracing, tracing_suspended


def untraced() -> AbstractContextManager[None]:
    """Keeps comparisons of sizes out of a ``torch.jit.trace``."""
    return tracing_suspended() if not is_compiling() and is_tracing() else nullcontext()


def check_like(name: str, tensor: Any, like: Tensor, shape: Sequence[int] | None = None) -> None:
    """A buffer or gradient has the device and dtype of ``like``, and by default its shape."""
    check_tensors(("input", name), (like, tensor))
    if tensor.dtype != like.dtype:
        raise RuntimeError(
            f"{name} is {dtype_name(tensor.dtype)}, expected {dtype_name(like.dtype)}"
        )
    with untraced():
        expected = tuple(like.shape if shape is None else shape)
        if tuple(tensor.shape) != expected:
            raise RuntimeError(f"{name} has shape {tuple(tensor.shape)}, expected {expected}")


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
