"""The dtypes that a call computes in under autocast. The result has the first tensor's dtype."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from deform_compat.core.dtypes import HALF_DTYPES
from deform_compat.operators.base import Operator, Role

_CAST = (torch.float32, *HALF_DTYPES)


def applies(operator: Operator[Any], tensors: Sequence[Any], fast: bool) -> bool:
    """False for a call that torchvision computes as it is, since its results must stay."""
    return fast or not operator.stock_skips_autocast(tensors)


def cast(operator: Operator[Any], tensors: Sequence[Any], fast: bool) -> tuple[Any, ...]:
    """To float32, which is torchvision's CUDA rule. ``fast`` keeps a half input half.

    Coordinates are never rounded down. Like autocast itself, it leaves float64 and integers alone.
    """
    dtype = tensors[0].dtype if fast and tensors[0].dtype in HALF_DTYPES else torch.float32
    return tuple(
        [
            tensor
            if tensor is None or tensor.dtype not in _CAST or tensor.dtype == dtype
            else tensor.to(dtype if operator.roles[name] is Role.DATA else torch.float32)
            for tensor, name in zip(tensors, operator.names)
        ]
    )
