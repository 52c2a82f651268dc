"""CUDA and ROCm."""

import torch

from deform_compat.core import old_torch
from deform_compat.core.device import Device, TorchvisionKernel


class Cuda(Device):
    order, packages = ("native", "triton", "grid_sample", "portable"), ("triton",)
    has_events = has_embedding_bag = True
    longest_sum = None
    torchvision = TorchvisionKernel(widens_indices=True, nan_is_pixel_zero=True)

    def reduces_matmul(self) -> bool:
        return old_torch.reduces_matmul(torch.backends.cuda)

    def conditions(self, like: torch.Tensor) -> tuple[bool, ...]:
        return self.is_capturing(), self.reduces_matmul(), not self.torchvision_faults(like.device)

    def torchvision_faults(self, device: torch.device) -> list[str]:
        """On a side stream its kernel would race with its inputs, and no graph would record it."""
        if not (old_torch.torchvision_ignores_streams() and torch.cuda.is_initialized()):
            return []
        is_side_stream = torch.cuda.current_stream(device) != torch.cuda.default_stream(device)
        reason = "torchvision before 0.29 launches only on the default stream"
        return [reason] if is_side_stream or self.is_capturing() else []
