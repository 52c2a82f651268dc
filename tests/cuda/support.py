"""Small helpers for the triton back end's tests."""

from contextlib import contextmanager

import pytest
import torch
from hypothesis import Phase, settings

from deform_compat.cuda.requirements import triton_problem

needs_triton = pytest.mark.skipif(triton_problem() is not None, reason=str(triton_problem()))


def misaligned(tensor):
    """A contiguous copy that begins one element into its storage."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


@contextmanager
def deterministic_mode(warn_only=False):
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextmanager
def fewer_examples(count):
    """Each example costs up to three compilations, so one that fails is not shrunk either."""
    seeded = settings.get_profile("seeded")
    settings.register_profile("few", seeded, max_examples=count, phases=[Phase.generate])
    settings.load_profile("few")
    try:
        yield
    finally:
        settings.load_profile("seeded")
