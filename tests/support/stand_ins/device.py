"""A stand-in torch device. Its tensors are host memory under another device's label.

torch allows one such device per process, for good, and only before the first backward.
"""

import ctypes
from collections import Counter, deque
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils import backend_registration

from tests.support.stand_ins import mps_faults

KEY = "PrivateUse1"
# What is slow on a real device: "upload", "sync", and "cpu fallback" for an operator outside ATen.
events = Counter()
operators = deque(maxlen=1000)  # the names of the latest that ran, views apart


class Clock:
    """The device's time, so that no test depends on the machine's. An operator takes 1 ms.

    Work is queued, as on a real device. The host sees it take time only by waiting for it.
    """

    def __init__(self):
        self._queued = self._waited = 0

    def advance(self, milliseconds):
        self._queued += milliseconds

    def wait(self):
        self._waited = self._queued

    def seconds(self):
        return self._waited / 1e3


clock = Clock()

_HOST, _STAND_IN = 1, 12  # DLPack's device types
_METADATA_ONLY = ("as_strided", "view", "_reshape_alias", "unfold")
_NEED_A_SYNC = ("_local_scalar_dense", "equal", "nonzero", "masked_select")
_MISSING = ("_embedding_bag", "_embedding_bag_forward_only")  # as on several real devices
# ATen's own would refuse an unknown device, or hide the operator from its fault.
_COMPOSITE = ("convolution", "convolution_backward", "constant_pad_nd")
_libraries = []


class _DLTensorHead(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("type", ctypes.c_int32), ("index", ctypes.c_int32))


_open_capsule = ctypes.pythonapi["PyCapsule_GetPointer"]
_open_capsule.restype = ctypes.POINTER(_DLTensorHead)


def why_unavailable():
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        return f"torch {torch.__version__} cannot define a device in Python"
    if torch._C._get_privateuse1_backend_name() != "privateuseone":
        return "a real device has taken torch's one slot for the stand-in"
    return None


def install(name):
    backend_registration._setup_privateuseone_for_python_backend(name, _DeviceModule())
    anything, aten = (torch.library.Library(namespace, "IMPL") for namespace in ("_", "aten"))
    _libraries.extend((anything, aten))
    anything.fallback(torch.library.fallthrough_kernel, f"Autocast{KEY}")
    anything.fallback(_compute, KEY)
    aten.impl("_copy_from", _copy_from, KEY)
    for operator in _METADATA_ONLY:
        aten.impl(operator, _bound(_change_metadata, operator), KEY)
    for operator in _COMPOSITE:
        aten.impl(operator, _bound(_compute, operator), KEY)
    aten.impl("set_.source_Storage_storage_offset", _set_storage, KEY)
    torch.serialization.register_package(15, lambda storage: None, partial(_restore_storage, name))
    aten.impl("conv2d", _autocast_conv2d, f"Autocast{KEY}")


def host_view(tensors):
    """The same memory as CPU tensors. It counts as no transfer."""
    return _map_tensors(lambda tensor: _labelled(tensor, _HOST), tensors)


def device_view(tensors):
    return _map_tensors(lambda tensor: _labelled(tensor, _STAND_IN), tensors)


def _map_tensors(function, value):
    if isinstance(value, (list, tuple)):
        return type(value)([_map_tensors(function, item) for item in value])
    if isinstance(value, dict):
        return {name: _map_tensors(function, item) for name, item in value.items()}
    return function(value) if isinstance(value, torch.Tensor) else value


def _labelled(tensor, device_type):
    capsule = torch._C._to_dlpack(tensor)
    head = _open_capsule(ctypes.py_object(capsule), b"dltensor").contents
    head.type, head.index = device_type, 0
    return torch._C._from_dlpack(capsule)


class _DeviceModule:
    """What ``torch.<name>`` must answer."""

    conv = SimpleNamespace(allow_hf32=True)
    is_available = is_initialized = staticmethod(lambda: True)
    _is_in_bad_fork = is_current_stream_capturing = staticmethod(lambda: False)
    manual_seed_all = synchronize = staticmethod(lambda *_: None)
    get_device_name = staticmethod(lambda _=None: "")
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 1)
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])


def _bound(kernel, name):
    operator = getattr(torch.ops.aten, name).default
    return lambda *args, **kwargs: kernel(operator, *args, **kwargs)


def _change_metadata(operator, *args, **kwargs):
    return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


def _set_storage(tensor, *args):
    return _change_metadata(torch.ops.aten.set_.source_Storage_storage_offset, tensor, *args)


def _restore_storage(name, storage, location):
    """For ``torch.load``. A real plug-in registers the like of it."""
    if location.partition(":")[0] != name:
        return None
    return torch.empty(0, dtype=torch.uint8).set_(storage).to(name).untyped_storage()


def _copy_from(source, target, non_blocking=False):
    events["upload"] += source.is_cpu
    events["sync"] += target.is_cpu
    if target.is_cpu:
        clock.wait()
    elif not source.is_cpu:
        operators.append("copy")
    host_view(target).copy_(host_view(source))
    return target


def _autocast_conv2d(*args):
    name = args[0].device.type
    args = _map_tensors(lambda t: t.to(torch.get_autocast_dtype(name)), args)
    with torch.autocast(name, enabled=False):
        return torch.conv2d(*args)


def _compute(operator, *args, **kwargs):
    """Runs any operator's CPU kernel on the device's memory."""
    name = operator.overloadpacket.__name__
    if name in _MISSING:
        raise NotImplementedError(f"the stand-in device has no {operator}")
    events["sync"] += name in _NEED_A_SYNC
    events["cpu fallback"] += operator.namespace != "aten"
    operators.append(name)
    clock.advance(1)
    lent = []

    def lend(tensor):
        if tensor.is_cpu and tensor.dim() > 0:
            raise RuntimeError(f"{operator} got a CPU tensor among the device's")
        # An empty one may be an out= argument, and relabelled memory cannot grow.
        view = host_view(tensor) if tensor.numel() else host_view(tensor).clone()
        lent.append((view, tensor))
        return tensor if tensor.is_cpu else view

    def take_back(result):
        owner = next((tensor for view, tensor in lent if view is result), None)
        if owner is None:
            return device_view(result)
        if owner.shape != result.shape:
            owner.data = device_view(result)
        return owner

    args, kwargs = _map_tensors(lend, (args, kwargs))
    if kwargs.get("device") is not None:
        kwargs["device"] = torch.device("cpu")
    return _map_tensors(take_back, mps_faults.compute(name, operator, args, kwargs))
