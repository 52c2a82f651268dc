"""Takes tensors to where torchvision has a kernel for them."""

import torch
from torch import Tensor

from deform_compat.core.dtypes import working_dtype
from deform_compat.core.torch_dispatcher import dispatch_key
from deform_compat.core.torch_state import is_compiling
from deform_compat.native import torchvision_op


def for_torchvision(operator: str, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Both in one dtype of float32 or better, and on the CPU if their device lacks the kernel."""
    dtype = working_dtype(torch.promote_types(first.dtype, second.dtype))
    device = first.device
    if not is_compiling() and not torchvision_op.has_kernel(operator, dispatch_key(device.type)):
        device = torch.device("cpu")
    return first.to(device, dtype), second.to(device, dtype)
