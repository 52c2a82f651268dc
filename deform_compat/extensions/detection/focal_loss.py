"""The sigmoid focal loss on class indices, in pure PyTorch. It has no back ends.

Each column of the input is a question of yes or no, and the answer is yes in the target's column.
A target that is no column is the background. A margin is the logit of the right answer.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from deform_compat.core.arguments import check_dtypes, check_like, check_rank, check_tensors
from deform_compat.core.dtypes import working_dtype
from deform_compat.core.tensor_kinds import is_ordinary_eager
from deform_compat.core.torch_state import untraced

_TILE = 2**20  # The number of elements that are computed at once, which bounds the memory.
_LOG_FLOOR = math.log(torch.finfo(torch.float32).tiny)  # Upstream's kernels floor a log here.

# From each element's margin, its sign, the log of its chance of being right, and gamma. The sign is
# 1 in the target's column, or else -1.
_Formula = Callable[[Tensor, Tensor, Tensor, float], Tensor]


class FocalLoss(NamedTuple):
    input: Tensor  # [rows, classes]
    target: Tensor  # [rows]
    weight: Tensor | None  # [classes]. The weight of a row's target scales the row.
    gamma: float
    alpha: float
    floors_every_log: bool = True  # Otherwise only the log in the target's column has a floor.


class LabelledLoss(NamedTuple):
    """The form of maskrcnn-benchmark and mmdet. A negative label marks a row to be ignored."""

    input: Tensor  # [rows, classes]
    labels: Tensor  # [rows]
    classes: int
    gamma: float
    alpha: float
    first_label: int  # The label of the first column.


def forward_into_buffer(loss: FocalLoss, output: Tensor) -> None:
    """Overwrites ``output`` with each element's loss."""
    _check(loss)
    check_like("output", output, loss.input)
    _fill(output, _value, loss)


def backward_into_buffer(loss: FocalLoss, grad_input: Tensor) -> None:
    """Overwrites ``grad_input`` with each element's slope. The caller applies its own gradient."""
    _check(loss)
    check_like("grad_input", grad_input, loss.input)
    _fill(grad_input, _slope, loss)


def labelled_forward(loss: LabelledLoss) -> Tensor:
    by_column = _by_column(loss)
    output = torch.empty_like(loss.input)
    forward_into_buffer(by_column, output)
    return output.masked_fill_(loss.labels[:, None] < 0, 0)


def labelled_backward(loss: LabelledLoss, grad_output: Tensor) -> Tensor:
    by_column = _by_column(loss)
    check_like("grad_output", grad_output, loss.input)
    slopes = torch.empty_like(loss.input)
    backward_into_buffer(by_column, slopes)
    return slopes.masked_fill_(loss.labels[:, None] < 0, 0).mul_(grad_output)


def _by_column(loss: LabelledLoss) -> FocalLoss:
    input, labels, classes, gamma, alpha, first_label = loss
    check_tensors(("input", "target"), (input, labels))
    check_rank("input", input, "[rows, classes]")
    if labels.is_floating_point():
        raise RuntimeError(f"target must hold integers, got {labels.dtype}")
    with untraced():
        if classes != input.shape[1]:
            raise RuntimeError(f"input has {input.shape[1]} classes, but num_classes is {classes}")
    return FocalLoss(input, labels.long() - first_label, None, gamma, alpha, floors_every_log=False)


def _value(margin: Tensor, sign: Tensor, log_chance_of_right: Tensor, gamma: float) -> Tensor:
    chance_of_wrong = torch.sigmoid(-margin)
    return -chance_of_wrong.pow(gamma) * log_chance_of_right


def _slope(margin: Tensor, sign: Tensor, log_chance_of_right: Tensor, gamma: float) -> Tensor:
    chance_of_wrong = torch.sigmoid(-margin)
    from_the_power = gamma * torch.sigmoid(margin) * log_chance_of_right
    return sign * chance_of_wrong.pow(gamma) * (from_the_power - chance_of_wrong)


def _fill(result: Tensor, formula: _Formula, loss: FocalLoss) -> None:
    input, target, weight, gamma, alpha, floors_every_log = loss
    dtype = working_dtype(input.dtype)
    classes = torch.arange(input.shape[1], device=input.device)
    rows_per_tile = max(_TILE // max(input.shape[1], 1), 1)
    for first in range(0, input.shape[0], rows_per_tile):
        rows = slice(first, first + rows_per_tile)
        one_hot = (target[rows, None] == classes).to(dtype)
        sign = 2 * one_hot - 1
        share = one_hot * alpha + (1 - one_hot) * (1 - alpha)
        if weight is not None:
            share = share * weight[target[rows], None]
        margin = sign * input[rows].to(dtype)
        log = logsigmoid(margin)
        floored = log.clamp(min=_LOG_FLOOR)
        log = floored if floors_every_log else torch.where(sign > 0, floored, log)
        result[rows] = share * formula(margin, sign, log, gamma)


def _check(loss: FocalLoss) -> None:
    tensors = (loss.input, loss.target, loss.weight)
    check_tensors(("input", "target", "weight"), tensors, optional=("weight",))
    check_rank("input", loss.input, "[rows, classes]")
    check_dtypes(("input",), (loss.input,))
    with untraced():
        rows = loss.input.shape[0]
        if loss.target.dtype != torch.int64 or tuple(loss.target.shape) != (rows,):
            raise RuntimeError(
                f"target must hold an int64 class for each of {rows} rows, got "
                f"{loss.target.dtype} in shape {tuple(loss.target.shape)}"
            )
    if loss.weight is not None:
        _check_weight(loss.weight, loss.target)


def _check_weight(weight: Tensor, target: Tensor) -> None:
    check_rank("weight", weight, "[classes]")
    if not is_ordinary_eager((target,)):
        return  # Its values cannot be read.
    has_no_weight = (target < 0) | (target >= len(weight))
    if has_no_weight.any():
        raise RuntimeError(
            f"target has the class {int(target[has_no_weight][0])}, but weight covers only "
            f"{len(weight)} classes. The background cannot be used with class weights."
        )
