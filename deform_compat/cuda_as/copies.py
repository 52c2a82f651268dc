"""The copies that a move to or from a GPU would make, for when the target is the CPU.

``images[i].cuda().div_(255)`` leaves the data set alone on a GPU, and a snapshot such as
``weight.detach().cpu()`` does not follow the training. Without copies, both would go silently
wrong. So a move that a program has written is taken to be a real one, unless we know better.

We know only of the memory that was asked for on CUDA, which gets a mark. The result of an operation
has none. Before 2.2, torch forgets the marks.
"""

from __future__ import annotations

import torch
from torch import Tensor

_MARK = "_was_asked_for_on_cuda"


def mark(tensor: Tensor) -> Tensor:
    """For new memory that was asked for on CUDA."""
    storage = _host_storage(tensor)
    if storage is not None:
        setattr(storage, _MARK, True)
    return tensor


def is_marked(tensor: Tensor) -> bool:
    return hasattr(_host_storage(tensor), _MARK)


def on_cuda(tensor: Tensor) -> Tensor:
    """For a tensor that is sent to CUDA, and that torch has found no reason to copy."""
    if not tensor.is_cpu or is_marked(tensor) or _may_be_trained(tensor):
        return tensor
    return mark(_copy_of(tensor))


def on_the_host(tensor: Tensor) -> Tensor:
    """The same for a tensor that is fetched from CUDA."""
    if _may_be_trained(tensor) and not is_marked(tensor):
        return tensor
    return _copy_of(tensor)


def _may_be_trained(tensor: Tensor) -> bool:
    """Its copy would be no leaf, and get no gradient. A program moves one only if it is there.

    ``Module.cuda`` does move its parameters, but with gradients off.
    """
    return tensor.requires_grad and tensor.is_leaf and torch.is_grad_enabled()


def _copy_of(tensor: Tensor) -> Tensor:
    return tensor.to(tensor.device, copy=True)  # A lazy layer's parameter refuses ``clone``.


def _host_storage(tensor: Tensor) -> torch.UntypedStorage | None:
    if type(tensor) not in (Tensor, torch.nn.Parameter) or not tensor.is_cpu:
        return None  # A subclass may be fake, or have no memory of its own.
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # It is sparse, or inside a transform of torch.func.
        return None
