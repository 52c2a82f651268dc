"""Tells the kinds of torch's errors apart."""

from __future__ import annotations

import torch


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator and several devices raise a bare RuntimeError, so the text must tell."""
    if isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)):
        return True
    message = str(error)
    return "out of memory" in message or "can't allocate memory" in message
