"""The fused kernels of Huawei's Driving SDK.

Importing mx_driving rewires torch (``is_cuda`` comes to mean ``is_npu``, for one), so it is used
only if the program has imported it.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from deform_compat.core.torch_state import private_autograd


def missing(function: str) -> list[str]:
    """The reason why this function cannot be called, if there is one."""
    if sys.modules.get("mx_driving") is None:
        return ["the program has not imported mx_driving"]
    found = hasattr(sys.modules["mx_driving"], function)
    return [] if found else [f"this mx_driving has no {function}"]


def too_many(*limits: tuple[str, int, int]) -> list[str]:
    """Each limit is what is counted, the count, and the most allowed."""
    return [f"it takes at most {most} {what}, got {n}" for what, n, most in limits if n > most]


def call_kernel(function: str, *arguments: Any) -> Tensor:
    output: Tensor = getattr(sys.modules["mx_driving"], function)(*arguments)
    return output


def gradients(
    forward: Callable[..., Tensor], tensors: Sequence[Any], grad: Tensor
) -> tuple[Tensor, ...]:
    """Its backward is public only through autograd, so this runs the forward again."""
    with private_autograd():
        leaves = [(t.clone() if t.is_inference() else t.detach()).requires_grad_() for t in tensors]
        return torch.autograd.grad(forward(*leaves), leaves, grad)
