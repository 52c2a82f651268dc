"""Making and moving tensors, and loading them. Each function takes torch's original first."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from deform_compat.cuda_as import copies, target
from deform_compat.cuda_as.target import means_cuda, translated
from deform_compat.cuda_as.wrappers import Original

_CUDA_TYPE_PREFIX = "torch.cuda."


# Making tensors.


def create(original: Original, /, *args: object, **kwargs: object) -> object:
    if kwargs.get("pin_memory") and not target.current().can_pin_memory:
        del kwargs["pin_memory"]
    if not means_cuda(kwargs.get("device")):
        return original(*args, **kwargs)
    kwargs["device"] = translated(kwargs["device"])
    return copies.mark(original(*args, **kwargs))


def as_tensor(
    original: Original, /, data: object, dtype: object = None, device: object = None
) -> object:
    return as_array(original, data, dtype=dtype, device=device)


def as_array(original: Original, /, *args: object, **kwargs: object) -> object:
    """On a CPU, the result may share the memory of an array or a tensor."""
    if not means_cuda(kwargs.get("device")):
        return original(*args, **kwargs)
    kwargs["device"] = translated(kwargs["device"])
    return copies.on_cuda(original(*args, **kwargs))


def generator(original: Original, /, device: object = "cpu") -> object:
    if not means_cuda(device):
        return original(device)
    device = translated(device)
    try:
        return original(device)
    except RuntimeError:  # A device with no generator of its own draws from the CPU's.
        return original("cpu")


def enter_device(original: Original, context: object, /, device: object) -> None:
    """For ``with torch.device(...)`` and ``torch.set_default_device``."""
    original(context, translated(device))


# Moving tensors.


def cuda(
    original: Original,
    tensor: Tensor,
    /,
    device: object = None,
    non_blocking: bool = False,
    **options: Any,
) -> Tensor:
    result = tensor.to(target.current().instead_of(device), non_blocking=non_blocking, **options)
    return _arrived(tensor, result)


def to(original: Original, tensor: Tensor, /, *args: object, **kwargs: object) -> object:
    device = args[0] if args else kwargs.get("device")
    if means_cuda(device):
        return _arrived(tensor, translate_and_move(original, tensor, *args, **kwargs))
    result = original(tensor, *args, **kwargs)
    # Only the string tells. A torch.device may be that of a tensor which was asked for on CUDA.
    is_fetched = isinstance(device, str) and device == "cpu" and copies.is_marked(tensor)
    return copies.on_the_host(tensor) if is_fetched and result is tensor else result


def _arrived(source: Tensor, result: Tensor) -> Tensor:
    # A subclass wraps its result anew, even where torch has made no copy.
    may_share_memory = result is source or type(result) is not Tensor
    return copies.on_cuda(result) if may_share_memory else copies.mark(result)


def translate_and_move(
    original: Original, moved: object, /, *args: object, **kwargs: object
) -> Any:
    """``to`` of a tensor or a module."""
    if args:
        args = (translated(args[0]), *args[1:])
    elif "device" in kwargs:
        kwargs["device"] = translated(kwargs["device"])
    return original(moved, *args, **kwargs)


def cpu(original: Original, tensor: Tensor, /, *args: object, **kwargs: object) -> Tensor:
    result: Tensor = original(tensor, *args, **kwargs)
    return copies.on_the_host(result) if tensor.is_cpu and target.current().is_cpu else result


def pin_memory(original: Original, tensor: Tensor, /, *args: object, **kwargs: object) -> object:
    """Pinning only makes a transfer faster."""
    if target.current().can_pin_memory:
        return original(tensor, *args, **kwargs)
    return tensor.clone()


# The old tensor types, such as torch.cuda.FloatTensor.


def construct(
    original: Original, /, *args: object, device: int | None = None, **kwargs: object
) -> Tensor:
    if len(args) == 1 and isinstance(args[0], Tensor):
        return args[0].to(_host_type(original).dtype).cuda(device)
    on_host: Tensor = _host_type(original)(*args, **kwargs)
    return on_host.cuda(device)


def has_type(instance: object, cuda_type: type) -> bool:
    if not isinstance(instance, Tensor) or instance.layout != torch.strided:
        return False
    is_on_target = instance.device.type == target.current().type
    return is_on_target and instance.dtype == _host_type(cuda_type).dtype


def convert(
    original: Original, tensor: Tensor, /, dtype: object = None, *args: object, **kwargs: object
) -> object:
    """``Tensor.type``."""
    host_type = _host_type(dtype)
    if host_type is None:
        return original(tensor, dtype, *args, **kwargs)
    return tensor.to(host_type.dtype).cuda()


def set_default_type(original: Original, /, t: object) -> None:
    """The parameter has torch's name for it."""
    host_type = _host_type(t)
    original(t if host_type is None else host_type)
    found = target.current()
    is_wanted = host_type is not None and not found.is_cpu
    if is_wanted != found.is_the_default_by_type:
        torch.set_default_device(found.device if is_wanted else None)
        found.is_the_default_by_type = is_wanted


def _host_type(cuda_type: object) -> Any:
    """``torch.FloatTensor`` for ``torch.cuda.FloatTensor`` or its name. It is None for the rest."""
    name = cuda_type
    if isinstance(cuda_type, type):
        name = f"{cuda_type.__module__}.{cuda_type.__name__}"
    if not isinstance(name, str) or not name.startswith(_CUDA_TYPE_PREFIX):
        return None
    return getattr(torch, name.removeprefix(_CUDA_TYPE_PREFIX), None)


# Loading. What may be unpickled, which is ``weights_only``, stays torch's and the user's choice.


def restore_location(original: Original, /, storage: object, location: str) -> object:
    """``torch.load`` places each storage with this, with or without a ``map_location``."""
    if not means_cuda(location):
        return original(storage, location)
    if target.current().descriptor.wraps_tensors:
        return storage  # Such a device has no storages. ``load_state_dict`` takes it from there.
    return original(storage, str(translated(location)))


def move_storage(
    original: Original, storage: object, /, device: object = None, non_blocking: bool = False
) -> object:
    """For ``map_location=lambda storage, _: storage.cuda(0)``."""
    index = target.index_of(device)
    location = "cuda" if index is None else f"cuda:{index}"
    return torch.serialization.default_restore_location(storage, location)  # type: ignore[arg-type]


def load_script(
    original: Original, /, f: object, map_location: object = None, *args: object, **kwargs: object
) -> object:
    """``torch.jit.load`` places its tensors in C++. The parameters have torch's names."""
    if map_location is None and target.current().is_cpu:
        map_location = "cpu"
    return original(f, translated(map_location), *args, **kwargs)
