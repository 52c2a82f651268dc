"""The calls that ``check`` makes: an operator's own cases, and those that all operators get."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from deform_compat.core.dtypes import HALF_DTYPES
from deform_compat.operators.base import AnyOperator, Role, by_name, converted

NAN_OFFSETS = "NaN offsets"


def cases(operator: AnyOperator, dtype: torch.dtype, device: str) -> Iterator[tuple[str, Any]]:
    for name, options in operator.cases.items():
        yield name, operator.sample(dtype=dtype, device=device, **options)
    typical = functools.partial(operator.sample, **operator.typical, dtype=dtype)
    if dtype in HALF_DTYPES:
        yield "float32 offsets", typical(offset_dtype=torch.float32, device=device)
    yield "sliced tensors", converted(typical(device=device), _sliced)
    yield "strided tensors", converted(typical(device=device), _strided)
    # Last, since a kernel that mishandles these may take the device down.
    for name, spoil in (("huge offsets", _make_huge), (NAN_OFFSETS, _make_nan)):
        call = typical()
        spoil(next(t for k, t in by_name(call).items() if operator.roles[k] is Role.COORDINATE))
        yield name, converted(call, lambda tensor: tensor.to(device))


def _sliced(tensor: Tensor) -> Tensor:
    """Contiguous, but like ``x[1:]`` it does not begin where its storage does."""
    return torch.cat([torch.zeros_like(tensor[:1]), tensor])[1:]


def _strided(tensor: Tensor) -> Tensor:
    """With gaps, and its first and last axes exchanged in memory."""
    turned = tensor.transpose(0, -1)
    return torch.stack([torch.zeros_like(turned), turned], dim=-1)[..., 1].transpose(0, -1)


def _make_huge(offsets: Tensor) -> None:
    flat = offsets.view(-1)
    flat[[0, len(flat) // 7, -1]] = torch.tensor([1e10, -math.inf, 2.0**31]).to(flat.dtype)


def _make_nan(offsets: Tensor) -> None:
    """Mid-image: torchvision's GPU kernels give zero if the other coordinate is outside."""
    middle = [size // 2 for size in offsets.shape]
    offsets[(0, *middle[1:])] = offsets[(-1, middle[1] - 1, *middle[2:])] = math.nan
