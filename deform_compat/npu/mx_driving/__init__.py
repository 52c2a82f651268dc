"""The fused kernels of Huawei's Driving SDK.

Importing mx_driving rewires torch (``is_cuda`` comes to mean ``is_npu``, for one), so it is used
only if the program has imported it.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from deform_compat.core.torch_state import private_autograd
from deform_compat.operators.base import CallT, Gradients, by_name, converted, differentiable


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


def gradients(forward: Callable[[CallT], Tensor], call: CallT, grad: Tensor) -> Gradients:
    """Its backward is public only through autograd, so this runs the forward again."""
    with private_autograd():
        call = converted(call, lambda t: t.clone() if t.is_inference() else t.detach())
        leaves = {name: by_name(call)[name].requires_grad_() for name in differentiable(call)}
        return dict(zip(leaves, torch.autograd.grad(forward(call), list(leaves.values()), grad)))
