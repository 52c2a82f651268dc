"""A convolution as torchvision's operator and plain ATen, for whatever is recording the call.

Such graphs load without this package. While patched, the operator's kernels route them.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from deform_compat.core import settings
from deform_compat.core.calls import HALF_DTYPES, ConvCall, Tensors
from deform_compat.core.nonfinite import SAFE_OFFSET, bounded_offset_and_mask
from deform_compat.core.positions import on_lower_edge
from deform_compat.core.torch_state import (
    constant_under_dynamo,
    dispatch_key,
    is_autocast_enabled,
    is_exporting,
)
from deform_compat.dispatch.execute import decomposed
from deform_compat.native import stock


def as_operator(call: ConvCall) -> Tensor:
    dtype, device = call.input.dtype, call.input.device.type
    if not stock.rerouted and not _stock_serves(device, is_exporting()):
        return decomposed(call)
    if _needs_float32(call):
        call = _with_tensors(call, [None if t is None else t.float() for t in _tensors(call)])
    if not is_exporting():
        offset, mask = call.offset, call.mask
        if call.zero_edge and call.training:
            offset = torch.where(on_lower_edge(call), offset.detach(), offset)
        if not stock.rerouted:
            offset, mask = bounded_offset_and_mask(offset, mask, SAFE_OFFSET)
        call = _with_tensors(call, [call.input, offset, call.weight, call.bias, mask])
    # The casts are made already, and torchvision's own rule would undo those of fast=True.
    with torch.autocast(device, enabled=False) if is_autocast_enabled(device) else nullcontext():
        output: Tensor = torch.ops.torchvision.deform_conv2d(*stock.operator_arguments(call))
    return output if output.dtype == dtype else output.to(dtype)


@constant_under_dynamo
def _stock_serves(device_type: str, exporting: bool) -> bool:
    """Loads torchvision. An exported graph may be run on another device, so any kernel will do."""
    if stock.import_error():
        return False
    return stock.has_kernel(stock.FORWARD, "CPU" if exporting else dispatch_key(device_type))


# Old versions of torch.compile cannot trace the call's own property and method.
def _tensors(call: ConvCall) -> Tensors:
    return call.input, call.offset, call.weight, call.bias, call.mask


def _with_tensors(call: ConvCall, tensors: list[Any]) -> ConvCall:
    rest = [call.window, call.groups, call.offset_groups, call.zero_edge, call.fast, call.training]
    fields: list[Any] = tensors + rest
    return ConvCall(*fields)


def _needs_float32(call: ConvCall) -> bool:
    """Whether torchvision's own kernel may get this call, and would refuse or spoil it."""
    dtype = call.input.dtype
    if dtype not in HALF_DTYPES:
        return False
    if stock.rerouted and not is_exporting() and (settings.current.fast or not call.fast):
        return False
    mixed = any(t is not None and t.dtype != dtype for t in _tensors(call))
    return mixed or call.fast or dtype == torch.bfloat16
