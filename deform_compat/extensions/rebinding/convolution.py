"""``deform_conv`` and ``modulated_deform_conv``, as BasicSR, detectron2 and their copies have them.

The originals run only on CUDA, so there is nothing to compare with: their parameters must match.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from deform_compat.dispatch.execute import needs_grad
from deform_compat.dispatch.path import compute
from deform_compat.extensions.convolution import checked_request
from deform_compat.extensions.refusals import guarded

Function = Callable[..., Tensor]


def _plain(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    deformable_groups: int = 1,
    im2col_step: int = 64,
) -> Tensor:
    tensors, window = (input, offset, weight, None, None), (stride, padding, dilation)
    return compute(checked_request(tensors, window, groups, deformable_groups))


def _modulated(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    deformable_groups: int = 1,
) -> Tensor:
    tensors, window = (input, offset, weight, bias, mask), (stride, padding, dilation)
    return compute(checked_request(tensors, window, groups, deformable_groups))


def plain(original: Function) -> Function | None:
    return _replacement(original, _plain, _is_on_cuda)


def modulated(original: Function) -> Function | None:
    return _replacement(original, _modulated, _is_on_cuda)


def detectron2_plain(original: Function) -> Function | None:
    """It has a forward off CUDA, on torchvision's operator, for one deformable group."""

    def serves(*arguments: Any) -> bool:
        tensors = [t for t in arguments if isinstance(t, Tensor)]
        return _is_on_cuda(*arguments) or (arguments[7:8] in ((), (1,)) and not needs_grad(tensors))

    return _replacement(original, _plain, serves)


def _is_on_cuda(input: Any = None, *rest: Any) -> bool:
    return isinstance(input, Tensor) and input.is_cuda  # the originals' own test


def _replacement(original: Any, ours: Function, serves: Callable[..., bool]) -> Function | None:
    forward = getattr(getattr(original, "__self__", None), "forward", None)
    if forward is None or _parameters(forward)[1:] != _parameters(ours):
        return None
    theirs = guarded(original, lambda: ours)

    def replacement(*arguments: Any, **keywords: Any) -> Tensor:
        return (theirs if serves(*arguments) else ours)(*arguments, **keywords)

    return replacement


def _parameters(function: Function) -> list[tuple[str, Any]]:
    return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]
