"""The copies that a move to or from a GPU would make, for when the target is the CPU.

``images[i].cuda().div_(255)`` leaves the data set alone on a GPU, and a snapshot such as
``weight.detach().cpu()`` does not follow the training. Without copies, both would go silently
wrong. So memory that was asked for on CUDA gets a mark, and a move copies where it changes sides.

The result of an operation has no mark, whichever side its operands were on, and so counts as the
host's. Before 2.2, torch forgets the marks: ``cuda()`` then always copies, and ``cpu()`` never.
"""

from __future__ import annotations

import torch
from torch import Tensor

_MARK = "_was_asked_for_on_cuda"


def mark(tensor: Tensor) -> Tensor:
    """For a new tensor that was asked for on CUDA."""
    storage = _host_storage(tensor)
    if storage is not None:
        setattr(storage, _MARK, True)
    return tensor


def sent_to_cuda(source: Tensor, result: Tensor) -> Tensor:
    """``result`` is what torch made of the move, which may be ``source`` itself."""
    # The copy of a parameter would be no parameter, and would not be trained. Since autograd
    # guards such a tensor against changes in place, it is safe as it is.
    if result is source and source.is_cpu and not source.requires_grad and not _is_marked(source):
        result = source.to(source.device, copy=True)  # An uninitialized buffer refuses ``clone``.
    return mark(result)


def sent_to_cpu(source: Tensor, result: Tensor) -> Tensor:
    return source.clone() if result is source and _is_marked(source) else result


def _is_marked(tensor: Tensor) -> bool:
    return hasattr(_host_storage(tensor), _MARK)


def _host_storage(tensor: Tensor) -> torch.UntypedStorage | None:
    if type(tensor) not in (Tensor, torch.nn.Parameter) or not tensor.is_cpu:
        return None  # A subclass may be fake, or have no memory of its own.
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # It is sparse, or inside a transform of torch.func.
        return None
