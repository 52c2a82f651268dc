"""Finds this machine's devices. Imports torch, so commands import it inside ``run``."""

from __future__ import annotations

import sys
from importlib.util import find_spec

from deform_compat.core.device import Device, device_named
from deform_compat.core.private import private_device_type
from deform_compat.names import DEVICES
from deform_compat.process.import_hook import one_line


def known_devices() -> list[Device]:
    return [device_named(type) for type in dict.fromkeys((*DEVICES, private_device_type()))]


def load_plugin(device: Device, requested: bool = False) -> str | None:
    """If it is installed. Says why if that fails."""
    name = device.plugin
    if not name or (device.loads_on_request and not requested):
        return None
    try:
        if requested or (sys.modules.get(name) is None and find_spec(name) is not None):
            device.load()
    except Exception as error:
        return one_line(error)
    return None


def present_devices() -> dict[str, str]:
    """From each device, such as "cuda:0", to the name of its hardware if torch knows it."""
    for device in known_devices():
        load_plugin(device)
    return dict(pair for device in known_devices() for pair in device.present().items())
