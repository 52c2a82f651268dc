"""Finds this machine's devices, for the commands and for ``cuda_as``."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import NamedTuple

import torch

from deform_compat.core.device import Device, device_named
from deform_compat.core.dtypes import dtype_name
from deform_compat.core.private import private_device_type
from deform_compat.names import DEVICES
from deform_compat.process.failures import one_line

# From each device, such as "cuda:0", to the name of its hardware. That is "" if torch has none.
Hardware = dict[str, str]


class FoundDevices(NamedTuple):
    hardware: Hardware
    complaints: list[str]  # There is one for each device that was asked for and is absent.


def type_of(device: str) -> str:
    """Such as "cuda" for "cuda:0". Unlike ``torch.device``, it takes a type that is not loaded."""
    return device.partition(":")[0]


def known_devices() -> list[Device]:
    device_types = list(DEVICES)
    if private_device_type() not in device_types:
        device_types.append(private_device_type())
    return [device_named(device_type) for device_type in device_types]


def load_plugin(device: Device, requested: bool = False) -> str | None:
    """Loads the module that makes the device exist, and returns the error if that fails.

    Unless the user has ``requested`` the device, a module that is not installed is no error.
    """
    plugin = device.plugin
    if not plugin:
        return None
    if device.loads_on_request and not requested:
        return None
    try:
        if requested or _is_installed_but_not_imported(plugin):
            device.load()
    except Exception as error:
        return one_line(error)
    return None


def _is_installed_but_not_imported(module: str) -> bool:
    return sys.modules.get(module) is None and find_spec(module) is not None


def present_devices() -> Hardware:
    for device in known_devices():
        load_plugin(device)
    present = {}
    for device in known_devices():  # A plug-in may have renamed torch's private device type.
        present.update(device.present())
    return present


def find_devices(requested: Sequence[str]) -> FoundDevices:
    """The devices that the user named, such as "cuda" or "cuda:1". With no names, all of them."""
    plugin_errors = {}
    for device_type in {type_of(name) for name in requested}:
        plugin_errors[device_type] = load_plugin(device_named(device_type), requested=True)
    present = present_devices()
    if not requested:
        return FoundDevices(present, complaints=[])

    hardware = {}
    complaints = []
    for name in requested:
        matches = [device for device in present if name in (device, type_of(device))]
        if matches:
            hardware.update({device: present[device] for device in matches})
        elif error := why_it_cannot_hold(name, torch.float32):
            cause = plugin_errors[type_of(name)] or error
            complaints.append(f"device {name!r} is absent ({cause}); found {', '.join(present)}")
        else:
            hardware[name] = ""  # Some devices, such as xla, work without being listed.
    return FoundDevices(hardware, complaints)


def why_it_cannot_hold(device: str, dtype: torch.dtype) -> str | None:
    """None if a tensor of that dtype can go to the device and come back."""
    try:
        tensor = torch.zeros(1, dtype=dtype).to(device)
        tensor.cpu()
    except Exception as error:
        return one_line(error)
    if tensor.dtype != dtype:
        return f"the device has no {dtype_name(dtype)}"
    return None
