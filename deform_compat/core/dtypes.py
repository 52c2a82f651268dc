"""The dtypes that the operators take."""

import torch

HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (torch.float32, torch.float64, *HALF_DTYPES)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of coordinates and sums, in a call whose data has this dtype."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    """Such as "float32"."""
    return str(dtype).removeprefix("torch.")
