"""How far a result may be from the reference, as a share of the largest expected value."""

import torch

from deform_compat.operators.backend import Rounding
from deform_compat.operators.base import Call

_BY_DTYPE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_REDUCED_PRODUCTS = 3e-3  # TF32 and HF32 keep 10 or 11 bits.

# A float holds a large coordinate less exactly. This is its error for each pixel of its size.
_FLOAT32_PER_PIXEL = 4e-7
_FLOAT64_PER_PIXEL = 1e-15

_MODEL_FACTOR = 50  # A model's later layers enlarge a difference.
_MOST_FOR_A_MODEL = 0.05


def tolerance(call: Call, rounding: Rounding, dtype: torch.dtype) -> float:
    """For a result in ``dtype``, from a back end that rounds as ``rounding`` says."""
    allowed = _BY_DTYPE[dtype]
    if dtype == torch.float64:
        return allowed
    allowed += _FLOAT32_PER_PIXEL * _largest_coordinate(call, rounding)
    if rounding.products:
        allowed += _REDUCED_PRODUCTS
    return allowed


def model_tolerance(call: Call, rounding: Rounding) -> float:
    """For the outputs of a model that makes this call."""
    return min(_MODEL_FACTOR * tolerance(call, rounding, call.input.dtype), _MOST_FOR_A_MODEL)


def kink_distance(call: Call, rounding: Rounding) -> float:
    """How near a whole pixel a coordinate must be for rounding to move it to the other side."""
    per_pixel = _FLOAT64_PER_PIXEL if call.input.dtype == torch.float64 else _FLOAT32_PER_PIXEL
    return per_pixel * (_largest_coordinate(call, rounding) + 1)


def _largest_coordinate(call: Call, rounding: Rounding) -> float:
    """The largest, in pixels, that the back end holds in a float."""
    extent = float(call.operator.extent(call))
    image_size = call.operator.image_size(call)
    if not image_size or not rounding.positions:
        return extent
    return float(max(extent, *image_size))
