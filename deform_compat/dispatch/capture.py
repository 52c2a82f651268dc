"""A convolution as torchvision's operator and plain ATen, for whatever is recording the call.

Such graphs load without this package. While patched, the operator's kernels route them.
"""

from __future__ import annotations

from contextlib import nullcontext

import torch
from torch import Tensor

from deform_compat.core import settings
from deform_compat.core.calls import HALF_DTYPES, ConvCall
from deform_compat.core.nonfinite import SAFE_OFFSET, with_bounded_offsets
from deform_compat.core.positions import on_lower_edge
from deform_compat.core.torch_state import is_autocast_enabled, is_exporting
from deform_compat.native import stock


def as_operator(call: ConvCall) -> Tensor:
    import torchvision  # noqa: F401 - it defines the operator

    dtype, device = call.input.dtype, call.input.device.type
    if _needs_float32(call):
        call = call.with_tensors([None if t is None else t.float() for t in call.tensors])
    if not is_exporting():
        if call.zero_edge and call.training:
            offset = torch.where(on_lower_edge(call), call.offset.detach(), call.offset)
            call = call._replace(offset=offset)
        if not stock.rerouted:
            call = with_bounded_offsets(call, SAFE_OFFSET)
    # The casts are made already, and torchvision's own rule would undo those of fast=True.
    with torch.autocast(device, enabled=False) if is_autocast_enabled(device) else nullcontext():
        output: Tensor = torch.ops.torchvision.deform_conv2d(*stock.operator_arguments(call))
    return output if output.dtype == dtype else output.to(dtype)


def _needs_float32(call: ConvCall) -> bool:
    """Whether torchvision's own kernel may get this call, and would refuse or spoil it."""
    dtype = call.input.dtype
    if dtype not in HALF_DTYPES:
        return False
    if stock.rerouted and not is_exporting() and (settings.current.fast or not call.fast):
        return False
    mixed = any(t is not None and t.dtype != dtype for t in call.tensors)
    return mixed or call.fast or dtype == torch.bfloat16
