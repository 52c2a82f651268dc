"""The device that takes CUDA's place.

It is looked for when the program first asks something of CUDA. As torch is being imported, the
device's plug-in may be half loaded, and the program may not yet have chosen its visible devices.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

import numpy
import torch

from deform_compat.core.device import device_named
from deform_compat.core.present_devices import find_devices, present_devices, type_of
from deform_compat.names import AUTO
from deform_compat.settings import state

_CUDA = "cuda"
_CPU = torch.device("cpu")
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


class Target:
    """A device that is present, under a name such as "cpu", "npu" or "npu:1"."""

    def __init__(self, name: str) -> None:
        self.device = torch.device(name)
        self.type = self.device.type
        self.is_cpu = self.type == "cpu"
        self.descriptor = device_named(self.type)
        # "cuda:1" becomes "npu:1" if there is a choice of devices, and the user has made none.
        self.is_one_of_several = self.own("set_device") is not None
        self.follows_index = self.is_one_of_several and self.device.index is None
        # What the program has set, where the target has no way to keep that itself.
        self.current_index = 0
        self.is_the_default_by_type = False  # After ``set_default_tensor_type`` with CUDA's type.

    def own(self, name: str) -> Callable[..., object] | None:
        """What the target's module has in place of ``torch.cuda.<name>``."""
        if self.is_cpu:
            return None  # torch.cpu has some of the names, with other arguments and results.
        return getattr(self.descriptor.module, name, None)

    def instead_of(self, asked: object) -> torch.device:
        """``asked`` is a way to name a CUDA device, or None for the current one."""
        index = index_of(asked)
        if index is None or not self.follows_index:
            return self.device
        return torch.device(self.type, index)

    @functools.cached_property
    def can_pin_memory(self) -> bool:
        if self.is_cpu:
            return False
        try:
            torch.ops.aten.pin_memory(torch.empty(1, device="cpu"))  # This name is not wrapped.
        except RuntimeError:
            return False
        return True


def means_cuda(device: object) -> bool:
    """Whether this argument names a CUDA device. A bare number does."""
    if device is None:
        return False
    if type(device) is torch.device:
        return device != _CPU and device.type == _CUDA  # The first test is the quicker by far.
    if isinstance(device, str):
        return type_of(device) == _CUDA
    return type(device) is int or isinstance(device, numpy.integer)


def index_of(device: object) -> int | None:
    """-1 counts as none. ``get_device()`` gives it on a CPU, and programs pass it on."""
    if isinstance(device, str):
        device = torch.device(device.removesuffix(":-1"))
    index = device.index if isinstance(device, torch.device) else device
    return int(index) if isinstance(index, (int, numpy.integer)) and index >= 0 else None


def translated(device: object) -> object:
    """The target's device for one of CUDA's. Anything else is given back as it is."""
    return current().instead_of(device) if means_cuda(device) else device


def cuda_works() -> bool:
    """It asks NVML. CUDA's own check would fix ``CUDA_VISIBLE_DEVICES`` and spoil a later fork."""
    earlier = os.environ.get(_ASK_NVML)
    os.environ[_ASK_NVML] = "1"
    try:
        return torch.cuda.is_available()
    finally:
        if earlier is None:
            del os.environ[_ASK_NVML]
        else:
            os.environ[_ASK_NVML] = earlier
        if hasattr(torch.cuda.device_count, "cache_clear"):  # Before 2.3, torch keeps the count.
            torch.cuda.device_count.cache_clear()


def find(name: str) -> Target:
    """A ValueError says why ``name`` is no device for us."""
    if name == AUTO:
        types = [type_of(device) for device in present_devices()]
        return Target(next((type for type in types if type not in ("cpu", _CUDA)), "cpu"))
    if type_of(name) == _CUDA:
        raise ValueError(
            f"cuda_as={name}: name a device other than CUDA. `auto` leaves CUDA alone if it works"
        )
    if type_of(name) == "cpu":
        return Target("cpu")  # Its tensors have no index.
    complaints = find_devices([name]).complaints
    if complaints:
        raise ValueError(f"cuda_as={name}: {complaints[0]}")
    return Target(name)


def tell_the_report(outcome: str) -> None:
    state.findings["CUDA"] = {outcome}


_name = "cpu"
_found: Target | None = None


def choose(name: str) -> None:
    global _name, _found
    _name = name
    _found = None


def current() -> Target:
    global _found
    if _found is None:
        _found = find(_name)
        set_device = _found.own("set_device")
        if set_device is not None and _found.device.index is not None:
            set_device(_found.device)
        tell_the_report(f"sent to {_found.device}")
    return _found
