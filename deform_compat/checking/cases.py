"""The calls that ``check`` makes: an operator's own cases, and those that all operators get."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from deform_compat.core.dtypes import HALF_DTYPES
from deform_compat.operators.base import AnyOperator, Call, Role
from deform_compat.operators.calls import by_name, converted

NAN_OFFSETS = "NaN offsets"


class Case(NamedTuple):
    name: str
    call: Call


def cases(operator: AnyOperator, dtype: torch.dtype, device: str) -> Iterator[Case]:
    for name, options in operator.cases.items():
        yield Case(name, operator.sample(dtype=dtype, device=device, **options))

    typical = functools.partial(operator.sample, **operator.typical, dtype=dtype)
    if dtype in HALF_DTYPES:
        yield Case("float32 offsets", typical(offset_dtype=torch.float32, device=device))
    yield Case("sliced tensors", converted(typical(device=device), _sliced))
    yield Case("strided tensors", converted(typical(device=device), _strided))

    # These come last, since a kernel that mishandles them may take the device down.
    yield Case("huge offsets", _spoiled(typical(), _make_some_huge, device))
    yield Case(NAN_OFFSETS, _spoiled(typical(), _make_some_nan, device))


def _sliced(tensor: Tensor) -> Tensor:
    """A contiguous copy that, like ``x[1:]``, does not begin where its storage does."""
    return torch.cat([torch.zeros_like(tensor[:1]), tensor])[1:]


def _strided(tensor: Tensor) -> Tensor:
    """A copy with a gap after each value, and its first and last axes exchanged in memory."""
    turned = tensor.transpose(0, -1)
    interleaved = torch.stack([torch.zeros_like(turned), turned], dim=-1)
    return interleaved[..., 1].transpose(0, -1)


def _spoiled(call: Call, spoil: Callable[[Tensor], None], device: str) -> Call:
    """Lets ``spoil`` write into the offsets of a call on the CPU, and then moves the call."""
    roles = call.operator.roles
    coordinates = [
        tensor for name, tensor in by_name(call).items() if roles[name] is Role.COORDINATE
    ]
    spoil(coordinates[0])  # Every operator lists its offsets before its mask or weights.
    return converted(call, lambda tensor: tensor.to(device))


def _make_some_huge(offsets: Tensor) -> None:
    flat = offsets.view(-1)
    places = [0, len(flat) // 7, -1]
    flat[places] = torch.tensor([1e10, -math.inf, 2.0**31]).to(flat.dtype)


def _make_some_nan(offsets: Tensor) -> None:
    """Writes one NaN into the first image and one into the last, both in mid-image.

    At an edge, torchvision's GPU kernels give zero for a NaN if the other coordinate is outside.
    """
    second_axis, *later_axes = [size // 2 for size in offsets.shape[1:]]
    offsets[(0, second_axis, *later_axes)] = math.nan
    offsets[(-1, second_axis - 1, *later_axes)] = math.nan  # A convolution's other coordinate.
