"""A stand-in for ``tensorrt`` and for a GPU: enough for Torch-TensorRT to plan, not to build.

It changes torch for good, so it belongs in a process of its own.
"""

import importlib.machinery
import os
import sys
import types
from unittest import mock

import torch


class _AnyObject:
    def __init__(self, *arguments, **keywords):
        pass


class _AnyClass(type):
    """Every attribute is another such class, so enumerations and base classes exist."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(cls, name, _AnyClass(name, (_AnyObject,), {}))
        return getattr(cls, name)


class _AnyModule(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(self, name, _AnyClass(name, (_AnyObject,), {}))
        return getattr(self, name)


def import_torch_tensorrt():
    """The real package, without its C++ runtime, with the CPU as its device."""
    tensorrt = sys.modules["tensorrt"] = _AnyModule("tensorrt")
    tensorrt.__version__, tensorrt.__file__, tensorrt.__path__ = "11.1.0", __file__, []
    tensorrt.__spec__ = importlib.machinery.ModuleSpec("tensorrt", None, is_package=True)
    tensorrt.tensorrt = tensorrt.tensorrt_rtx = tensorrt  # it looks for its types under both
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.cuda.get_device_name = lambda device=None: "stand-in"
    torch.cuda.mem_get_info = lambda device=None: (2**36, 2**36)

    is_file = os.path.isfile
    with mock.patch(
        "os.path.isfile", lambda path: "libtorchtrt" not in str(path) and is_file(path)
    ):
        import torch_tensorrt

    convert = torch_tensorrt.Device.to
    torch_tensorrt.Device.to = lambda self, kind, **options: (
        torch.device("cpu") if kind is torch.device else convert(self, kind, **options)
    )
    return torch_tensorrt
