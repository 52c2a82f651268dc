"""``deform_conv`` and ``modulated_deform_conv``, as BasicSR, detectron2 and their copies have them.

The originals run only on CUDA, so there is nothing to compare with: their parameters must match.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from deform_compat.dispatch.execute import needs_grad
from deform_compat.dispatch.path import compute
from deform_compat.extensions.adapters import Named
from deform_compat.extensions.convolution import checked_request
from deform_compat.extensions.refusals import guarded
from deform_compat.operators.conv import CONV

_COMMON = "stride=1 padding=0 dilation=1 groups=1 deformable_groups=1"
_UNMODULATED = f"input offset weight {_COMMON} im2col_step=64"
_MODULATED = f"input offset mask weight bias=None {_COMMON}"


def _is_on_cuda(given: Named) -> bool:
    return getattr(given["input"], "is_cuda", False)  # the originals' own test


def _detectron2_serves(given: Named) -> bool:
    """It has a forward off CUDA, on torchvision's operator, for one deformable group."""
    tensors = [t for t in given.values() if isinstance(t, Tensor)]
    return _is_on_cuda(given) or (given["deformable_groups"] == 1 and not needs_grad(tensors))


def _replacement(parameters: str, serves: Callable[[Named], bool], original: Any) -> Any:
    forward = getattr(getattr(original, "__self__", None), "forward", None)
    found = list(inspect.signature(forward).parameters.values())[1:] if forward else []
    if " ".join(str(one.replace(annotation=one.empty)) for one in found) != parameters:
        return None
    defaults = {one.name: one.default for one in found}

    def read(*arguments: Any, **keywords: Any) -> Named:
        return {**defaults, **dict(zip(defaults, arguments)), **keywords}

    def ours(*arguments: Any, **keywords: Any) -> Tensor:
        given = read(*arguments, **keywords)
        tensors = [given.get(name) for name in CONV.names]
        window = [given[name] for name in ("stride", "padding", "dilation")]
        return compute(
            checked_request(tensors, window, given["groups"], given["deformable_groups"])
        )

    theirs = guarded(original, lambda: ours)

    def replacement(*arguments: Any, **keywords: Any) -> Any:
        return (theirs if serves(read(*arguments, **keywords)) else ours)(*arguments, **keywords)

    return replacement


unmodulated = partial(_replacement, _UNMODULATED, _is_on_cuda)
modulated = partial(_replacement, _MODULATED, _is_on_cuda)
detectron2_unmodulated = partial(_replacement, _UNMODULATED, _detectron2_serves)
