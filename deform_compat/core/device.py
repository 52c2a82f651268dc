"""What shared code may know of a device. Each vendor's subclass lies beside its back end."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple

import torch

from deform_compat import names

ASSUMED_MEMORY = 16 << 30  # In bytes, for a device that does not tell its own.
_FEWEST_TILE_VALUES = 1 << 25
_MOST_TILE_VALUES = 1 << 29


class TorchvisionKernel(NamedTuple):
    """Facts about torchvision's kernel for a device, from its source.

    The defaults are those of its CPU kernel, which the others copied.
    """

    # It works on as many images as the batch's largest divisor up to this. None means all of them.
    images_at_once: int | None = 32
    widens_indices: bool = False  # It turns to 64-bit indices once its column buffer needs them.
    # It converts a NaN position to pixel 0. PTX and Metal promise that, unless a type has 64 bits.
    nan_is_pixel_zero: bool = False
    ignores_storage_offset: bool = False  # It reads a view from the start of the storage.
    registers_on_first_call: bool = False  # The dispatcher does not list it before that.


class Device:
    """One type of device. The defaults suit a device that we know nothing of."""

    # Its back ends.
    order: ClassVar[tuple[str, ...]] = ("native", "grid_sample", "portable")
    fast_order: ClassVar[tuple[str, ...]] = ()  # The order under fast=True, if that differs.
    # These back ends run only once the program has imported the package of the same name.
    opt_in: ClassVar[tuple[str, ...]] = ()
    torchvision = TorchvisionKernel()

    # Its software.
    plugin: ClassVar[str | None] = None  # The module whose import makes the device exist.
    # The plug-in changes the whole process, so it is loaded only if the user names the device.
    loads_on_request = False
    packages: ClassVar[tuple[str, ...]] = ()  # Their versions belong in a bug report.

    # Its tensors.
    is_lazy = False  # It collects operators into a graph, which a wait would cut in two.
    # Its tensors are wrappers. A dispatcher kernel gets what is inside, where views do not work.
    wraps_tensors = False
    # Inside inference_mode, it can view a tensor that was made outside that mode.
    views_in_inference_mode = True
    # While calls are recorded or transformed, its calls take the decomposition and not our kernels.
    decomposes_under_modes = False

    # Its operators.
    has_events = False  # It has events that can time a call.
    has_embedding_bag = False
    # In a longer sum than this, some bmm kernels read outside their operands. None means no limit.
    longest_sum: int | None = 2**15 - 2

    def __init__(self, type: str) -> None:
        self.type = type

    @property
    def module(self) -> Any:
        """torch's module for the device, such as ``torch.cuda``. It is None if there is none."""
        return getattr(torch, self.type, None)

    def load(self) -> None:
        """Makes the device exist."""
        if self.plugin:
            __import__(self.plugin)

    def set_aside(self) -> AbstractContextManager[object] | None:
        """If the device's modes take over work on the CPU too, a context that turns them off."""
        return None

    def tile_values(self, device: torch.device) -> int:
        """How many values the portable back end's largest buffer may hold.

        It is large, since each tile costs launches.
        """
        try:
            memory: int = self.module.get_device_properties(device).total_memory
        except (TypeError, AttributeError, RuntimeError):
            memory = ASSUMED_MEMORY
        buffer_bytes = memory // 64
        float32_values = buffer_bytes // 4
        return min(max(float32_values, _FEWEST_TILE_VALUES), _MOST_TILE_VALUES)

    def present(self) -> dict[str, str]:
        """From each device of this type, such as "cuda:0", to its hardware's name or ""."""
        module = self.module
        if not hasattr(module, "is_available") or not module.is_available():
            return {}
        has_names = hasattr(module, "get_device_name")
        return {
            f"{self.type}:{index}": module.get_device_name(index) if has_names else ""
            for index in range(module.device_count())
        }

    def wait(self, device: torch.device) -> None:
        """Waits for the work on the current stream, but not for other streams."""
        torch.zeros(1, device=device).cpu()

    def is_capturing_launches(self) -> bool:
        """Whether a graph of launches is being recorded, which a copy to the host would break."""
        module = self.module
        if not hasattr(module, "is_current_stream_capturing") or not module.is_initialized():
            return False
        return bool(module.is_current_stream_capturing())

    def reduces_matmul(self) -> bool:
        """Whether torch may compute a float32 matrix product in TF32 or the like."""
        from deform_compat.core import old_torch  # It loads Dynamo, which ``cuda_as`` must not.

        return old_torch.reduces_matmul(torch.backends.mkldnn)

    def conditions(self, like: torch.Tensor) -> Hashable | None:
        """What routes depend on, apart from the call and the settings. None if that is unknown."""
        return None

    def torchvision_faults(self, device: torch.device) -> list[str]:
        """Why torchvision's kernel must not run now."""
        return []


@functools.cache
def device_named(type: str) -> Device:
    """The descriptor for a type such as "cuda". Its module is imported only when it is needed."""
    class_name = names.DEVICES.get(type)
    if not class_name:
        return Device(type)
    descriptor: Device = pkgutil.resolve_name(f"deform_compat.{class_name}")(type)
    return descriptor


def device_type_of(tensor: torch.Tensor) -> str:
    # tensor.device is slow enough to matter in a tiny call on a CPU.
    return "cpu" if tensor.is_cpu else tensor.device.type


def device_of(tensor: torch.Tensor) -> Device:
    return device_named(device_type_of(tensor))
