"""The dtypes that a call computes in under autocast. The result always has the input's dtype."""

from __future__ import annotations

import torch
from torch import Tensor

from deform_compat.core.calls import HALF_DTYPES, Tensors
from deform_compat.core.torch_state import dispatch_key, is_compiling
from deform_compat.native import stock


def _cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Like autocast itself, it leaves float64 and integers alone."""
    if tensor is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    return tensor.to(dtype)


def cast_coordinates(tensor: Tensor | None, input: Tensor) -> Tensor | None:
    """An offset or mask is never rounded down to a half type."""
    if tensor is None or tensor.dtype == input.dtype:
        return tensor
    return _cast(tensor, torch.float32)


def casts(tensors: Tensors, fast: bool) -> bool:
    """False for a call that torchvision computes as it is, since its bits must stay."""
    input, offset, weight, _, mask = tensors
    assert input is not None
    uniform = all(t is None or t.dtype == input.dtype for t in (offset, weight, mask))
    return fast or not uniform or _stock_casts(input.device.type)


def cast_for_conv(tensors: Tensors, fast: bool) -> Tensors:
    """float32 by default, which is torchvision's CUDA rule. ``fast`` keeps a half input half."""
    input, offset, weight, bias, mask = tensors
    assert input is not None
    if fast and input.dtype in HALF_DTYPES:
        return (
            input,
            cast_coordinates(offset, input),
            _cast(weight, input.dtype),
            _cast(bias, input.dtype),
            cast_coordinates(mask, input),
        )
    return tuple([_cast(tensor, torch.float32) for tensor in tensors])


def _stock_casts(device_type: str) -> bool:
    if is_compiling():
        return device_type == "cuda"
    stock.import_error()
    return stock.has_kernel(stock.FORWARD, f"Autocast{dispatch_key(device_type)}")
