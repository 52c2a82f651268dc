"""The calls that ``check`` makes: an operator's own cases, and those that all operators get."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from deform_compat.core.dtypes import HALF_DTYPES
from deform_compat.operators.base import Operator, Role, converted

NAN_OFFSETS, HUGE_OFFSETS = "NaN offsets", "huge offsets"


def cases(operator: Operator[Any], dtype: torch.dtype, device: str) -> Iterator[tuple[str, Any]]:
    for name, options in operator.cases.items():
        yield name, operator.sample(dtype=dtype, device=device, **options)
    if dtype in HALF_DTYPES:
        mixed = operator.sample(dtype=dtype, offset_dtype=torch.float32, device=device)
        yield "float32 offsets", mixed
    # Last, since a kernel that mishandles these may take the device down.
    for name, values in ((HUGE_OFFSETS, [1e10, -math.inf, 2.0**31]), (NAN_OFFSETS, [math.nan] * 3)):
        call = operator.sample(dtype=dtype)
        offsets = call[list(operator.roles.values()).index(Role.COORDINATE)].view(-1)
        offsets[[0, len(offsets) // 7, -1]] = torch.tensor(values).to(dtype)
        yield name, converted(call, lambda tensor: tensor.to(device))
