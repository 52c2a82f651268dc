"""Devices that have no back end of their own."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from deform_compat.core.device import Device, TorchvisionKernel


class Mps(Device):
    torchvision = TorchvisionKernel(None, nan_is_pixel_zero=True, ignores_storage_offset=True)

    def present(self) -> dict[str, str]:
        return {"mps": ""} if torch.backends.mps.is_available() else {}


class Xpu(Device):
    torchvision = TorchvisionKernel(widens_indices=True, registers_on_first_call=True)


class Hpu(Device):
    is_lazy = True


class _Traced(Device):
    is_lazy = wraps_tensors = decomposes_under_modes = loads_on_request = True
    views_in_inference_mode = False


class Lazy(_Traced):
    plugin = "torch._lazy.ts_backend"
    decomposes_under_modes = False  # its arange then makes tensors that have no views

    def load(self) -> None:
        importlib.import_module(self.plugin).init()


class Xla(_Traced):
    order = ("native", "portable")  # it runs grid_sample on the host
    plugin, packages = "torch_xla", ("torch_xla",)


class Jax(_Traced):
    order, plugin, packages = ("portable",), "torchax", ("torchax",)
    views_in_inference_mode = True  # most of them; and cpu() fails on a tensor made in that mode

    def load(self) -> None:
        importlib.import_module("torchvision")  # which cannot load afterwards
        importlib.import_module(self.plugin).enable_globally()

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Its own ``disable_temporarily`` forgets that it is on."""
        torchax = importlib.import_module(self.plugin)
        torchax.disable_globally()
        try:
            yield
        finally:
            torchax.enable_globally()


class Vulkan(Device):
    plugin, packages, loads_on_request = "torchvulkan", ("torchvulkan",), True
