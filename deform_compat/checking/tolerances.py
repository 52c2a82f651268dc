"""How far a result may be from the reference."""

import math
from typing import Any

import torch

from deform_compat.operators.backend import Rounding
from deform_compat.operators.base import Call

_BY_DTYPE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_PER_PIXEL = 4e-7  # of a coordinate that is held in float32
_REDUCED_PRODUCT = 3e-3  # TF32 and HF32 keep 10 or 11 bits


def tolerance(call: Call, rounding: Rounding, dtype: torch.dtype) -> float:
    if dtype == torch.float64:
        return _BY_DTYPE[dtype]
    coordinates = _PER_PIXEL * _extent(call, rounding)
    return _BY_DTYPE[dtype] + coordinates + _REDUCED_PRODUCT * rounding.products


def model_tolerance(call: Call, rounding: Rounding) -> float:
    """Of the outputs of a model that makes this call. Later layers enlarge a difference."""
    return min(50 * tolerance(call, rounding, call.input.dtype), 0.05)


def kink_distance(call: Call, rounding: Rounding) -> float:
    """How near a whole pixel a coordinate may be and still round to the other side."""
    per_pixel = 1e-15 if call.input.dtype == torch.float64 else _PER_PIXEL
    return per_pixel * (_extent(call, rounding) + 1)


def _extent(call: Any, rounding: Rounding) -> float:
    *rows, width = getattr(call, "image_size", (0, 0)) if rounding.positions else (0, 0)
    return float(max(call.operator.extent(call), math.prod(rows), width))
