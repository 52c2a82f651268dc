"""Devices that have no back end of their own. ``Device`` says what each attribute means."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from deform_compat.core.device import Device, TorchvisionKernel


class Mps(Device):
    torchvision = TorchvisionKernel(
        images_at_once=None, nan_is_pixel_zero=True, ignores_storage_offset=True
    )

    def present(self) -> dict[str, str]:
        """There is at most one, and torch does not name its hardware."""
        return {"mps": ""} if torch.backends.mps.is_available() else {}


class Xpu(Device):
    torchvision = TorchvisionKernel(widens_indices=True, registers_on_first_call=True)


class Hpu(Device):
    is_lazy = True


class _Traced(Device):
    """A device that records operators in a graph, and runs the graph when a value is needed."""

    is_lazy = True
    wraps_tensors = True
    decomposes_under_modes = True
    loads_on_request = True
    views_in_inference_mode = False


class Lazy(_Traced):
    plugin = "torch._lazy.ts_backend"
    decomposes_under_modes = False  # Under a mode, its arange makes tensors that have no views.

    def load(self) -> None:
        importlib.import_module(self.plugin).init()


class Xla(_Traced):
    order = ("native", "portable")  # It would run grid_sample on the host.
    plugin = "torch_xla"
    packages = ("torch_xla",)


class Jax(_Traced):
    order = ("portable",)
    plugin = "torchax"
    packages = ("torchax",)
    # Most views work in that mode, whereas cpu() fails on a copy that was made in it.
    views_in_inference_mode = True

    def load(self) -> None:
        importlib.import_module("torchvision")  # It cannot load once torchax is enabled.
        importlib.import_module(self.plugin).enable_globally()

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """torchax has ``disable_temporarily`` for this, but that forgets that torchax was on."""
        torchax = importlib.import_module(self.plugin)
        torchax.disable_globally()
        try:
            yield
        finally:
            torchax.enable_globally()


class Vulkan(Device):
    plugin = "torchvulkan"
    packages = ("torchvulkan",)
    loads_on_request = True
