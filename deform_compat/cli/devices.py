"""Finds this machine's devices. Imports torch, so commands import it inside ``run``."""

from __future__ import annotations

import sys
from importlib.util import find_spec
from typing import Any

import torch

from deform_compat.core.private import private_device_type
from deform_compat.startup.import_hook import import_failure


def load_torch_npu() -> str | None:
    """Before torch 2.5 the device exists only after this import. Says why if it fails."""
    installed = sys.modules.get("torch_npu") is None and find_spec("torch_npu") is not None
    return import_failure("torch_npu") if installed else None


def present_devices() -> dict[str, str]:
    """From each device, such as "cuda:0", to the name of its hardware if torch knows it."""
    load_torch_npu()
    devices = {"cpu": ""}
    if torch.backends.mps.is_available():
        devices["mps"] = ""
    for kind in dict.fromkeys(("cuda", "xpu", "npu", private_device_type())):
        module: Any = getattr(torch, kind, None)
        if getattr(module, "is_available", bool)():
            name_of = getattr(module, "get_device_name", lambda _: "")
            devices.update({f"{kind}:{n}": name_of(n) for n in range(module.device_count())})
    return devices
