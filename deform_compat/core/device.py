"""What shared code may know of a device. Each vendor's subclass lies beside its back end."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple

import torch

from deform_compat import names
from deform_compat.core import old_torch


class TorchvisionKernel(NamedTuple):
    """From torchvision's source. The defaults are its CPU kernel's, which the others copied."""

    images_at_once: int | None = 32  # the batch's largest divisor up to this; None is all of it
    widens_indices: bool = False  # to 64 bits, once its column buffer needs them
    nan_is_pixel_zero: bool = False  # PTX and Metal say so, if neither type has 64 bits
    ignores_storage_offset: bool = False
    registers_on_first_call: bool = False


class Device:
    """The defaults suit a device that we know nothing of."""

    order: ClassVar[tuple[str, ...]] = ("native", "grid_sample", "portable")  # of back ends
    fast_order: ClassVar[tuple[str, ...]] = ()  # where fast=True differs
    plugin: ClassVar[str | None] = None  # the module whose import makes the device exist
    loads_on_request = False  # its plug-in changes the process, so only its name may load it
    packages: ClassVar[tuple[str, ...]] = ()  # whose versions belong in a bug report
    opt_in: ClassVar[tuple[str, ...]] = ()  # back ends that wait for an import of their own name
    is_lazy = False  # it collects operators into a graph, which a wait would cut in two
    wraps_tensors = False  # and a kernel gets what is inside, whose views do not work
    views_in_inference_mode = True  # of a tensor that was made outside that mode
    decomposes_under_modes = False  # which keeps such a device's calls out of our kernels
    has_events = False  # that can time a call
    has_embedding_bag = False
    longest_sum: int | None = 2**15 - 2  # past it, some bmm kernels read outside their operands
    torchvision = TorchvisionKernel()

    def __init__(self, type: str) -> None:
        self.type = type

    @property
    def module(self) -> Any:
        """Such as ``torch.cuda``, or None."""
        return getattr(torch, self.type, None)

    def load(self) -> None:
        """Makes the device exist."""
        if self.plugin:
            __import__(self.plugin)

    def set_aside(self) -> AbstractContextManager[Any] | None:
        """For a device whose modes take over work on the CPU too."""
        return None

    def tile_values(self, device: torch.device) -> int:
        """In portable's largest buffer: a 64th of the memory, since each tile costs launches."""
        describe = getattr(self.module, "get_device_properties", None)
        try:
            memory: int = describe(device).total_memory  # type: ignore[misc]
        except (TypeError, AttributeError, RuntimeError):
            memory = 16 << 30
        return min(max(memory // 256, 1 << 25), 1 << 29)

    def present(self) -> dict[str, str]:
        """From each device of this type, such as "cuda:0", to its hardware if torch knows that."""
        if not getattr(self.module, "is_available", bool)():
            return {}
        name_of = getattr(self.module, "get_device_name", lambda _: "")
        return {f"{self.type}:{n}": name_of(n) for n in range(self.module.device_count())}

    def wait(self, device: torch.device) -> None:
        """For the current stream alone."""
        torch.zeros(1, device=device).cpu()

    def is_capturing(self) -> bool:
        """Whether a graph of launches is being recorded, which a copy to the host would break."""
        module = self.module
        can_tell = hasattr(module, "is_current_stream_capturing") and module.is_initialized()
        return bool(can_tell and module.is_current_stream_capturing())

    def reduces_matmul(self) -> bool:
        """Whether torch may compute a float32 matrix product in TF32 or the like."""
        return old_torch.reduces_matmul(torch.backends.mkldnn)

    def conditions(self, like: torch.Tensor) -> Hashable | None:
        """What routes depend on, apart from the call and the settings. None if that is unknown."""
        return None

    def torchvision_faults(self, device: torch.device) -> list[str]:
        """Why torchvision's kernel must not run now."""
        return []


@functools.cache
def device_named(type: str) -> Device:
    row = names.DEVICES.get(type)
    descriptor: Any = pkgutil.resolve_name(f"deform_compat.{row}") if row else Device
    return descriptor(type)  # type: ignore[no-any-return]


def device_of(tensor: torch.Tensor) -> Device:
    # tensor.device is slow enough to matter in a tiny call on a CPU.
    return device_named("cpu" if tensor.is_cpu else tensor.device.type)
