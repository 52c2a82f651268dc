"""CUDA and ROCm."""

from typing import NamedTuple

import torch

from deform_compat.core import old_torch
from deform_compat.core.device import Device, TorchvisionKernel


class _Conditions(NamedTuple):
    is_capturing: bool
    reduces_matmul: bool
    torchvision_may_run: bool


class Cuda(Device):
    order = ("native", "triton", "grid_sample", "portable")
    packages = ("triton",)
    has_events = True
    has_embedding_bag = True
    longest_sum = None
    torchvision = TorchvisionKernel(widens_indices=True, nan_is_pixel_zero=True)

    def reduces_matmul(self) -> bool:
        return old_torch.reduces_matmul(torch.backends.cuda)

    def conditions(self, like: torch.Tensor) -> _Conditions:
        return _Conditions(
            is_capturing=self.is_capturing_launches(),
            reduces_matmul=self.reduces_matmul(),
            torchvision_may_run=not self.torchvision_faults(like.device),
        )

    def torchvision_faults(self, device: torch.device) -> list[str]:
        """A kernel on the wrong stream would race with its inputs, and no graph would record it."""
        if not old_torch.torchvision_ignores_streams() or not torch.cuda.is_initialized():
            return []
        is_side_stream = torch.cuda.current_stream(device) != torch.cuda.default_stream(device)
        if is_side_stream or self.is_capturing_launches():
            return ["torchvision before 0.29 launches only on the default stream"]
        return []
