"""The sigmoid focal loss on class indices, in pure PyTorch. It has no back ends."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from deform_compat.core.arguments import check_dtypes, check_rank, check_tensors
from deform_compat.core.dtypes import working_dtype
from deform_compat.core.torch_state import is_ordinary_eager, untraced

_TILE = 2**20  # elements
_LOG_FLOOR = math.log(torch.finfo(torch.float32).tiny)

Term = Callable[[Tensor, Tensor, float], Tensor]


def loss(margin: Tensor, sign: Tensor, gamma: float) -> Tensor:
    """``margin`` is the logit of the right answer, and ``sign`` its slope."""
    return -torch.sigmoid(-margin).pow(gamma) * logsigmoid(margin).clamp(min=_LOG_FLOOR)


def slope(margin: Tensor, sign: Tensor, gamma: float) -> Tensor:
    wrong, log_right = torch.sigmoid(-margin), logsigmoid(margin).clamp(min=_LOG_FLOOR)
    return sign * wrong.pow(gamma) * (gamma * torch.sigmoid(margin) * log_right - wrong)


def check(input: Tensor, target: Tensor, weight: Tensor | None) -> None:
    check_tensors(("input", "target", "weight"), (input, target, weight), optional=("weight",))
    check_rank("input", input, "[rows, classes]")
    check_dtypes(("input",), (input,))
    with untraced():
        if target.dtype != torch.int64 or target.shape != input.shape[:1]:
            raise RuntimeError(
                f"target must hold an int64 class for each of {input.shape[0]} rows, got "
                f"{target.dtype} in shape {tuple(target.shape)}"
            )
    if weight is not None:
        check_rank("weight", weight, "[classes]")
        is_readable = is_ordinary_eager((target,))
        if is_readable and (lacking := (target < 0) | (target >= len(weight))).any():
            raise RuntimeError(
                f"target has the class {int(target[lacking][0])}, but weight covers only "
                f"{len(weight)} classes. The background cannot be used with class weights."
            )


def write(term: Term, result: Tensor, tensors: tuple[Any, ...], gamma: float, alpha: float) -> None:
    """Fills ``result`` with ``loss`` or ``slope``. A target that is no column is the background."""
    input, target, weight = tensors
    dtype, classes = working_dtype(input.dtype), torch.arange(input.shape[1], device=input.device)
    step = max(_TILE // max(input.shape[1], 1), 1)
    for first in range(0, input.shape[0], step):
        rows = slice(first, first + step)
        positive = (target[rows, None] == classes).to(dtype)
        sign, share = 2 * positive - 1, positive * alpha + (1 - positive) * (1 - alpha)
        if weight is not None:
            share = share * weight[target[rows], None]
        result[rows] = share * term(sign * input[rows].to(dtype), sign, gamma)
