"""Devices that have no back end of their own."""

import torch

from deform_compat.core.device import Device, TorchvisionKernel


class Mps(Device):
    torchvision = TorchvisionKernel(None, nan_is_pixel_zero=True, ignores_storage_offset=True)

    def present(self) -> dict[str, str]:
        return {"mps": ""} if torch.backends.mps.is_available() else {}


class Xpu(Device):
    torchvision = TorchvisionKernel(widens_indices=True, registers_on_first_call=True)


class Lazy(Device):
    is_lazy = True
