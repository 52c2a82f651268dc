"""Small helpers for the triton back end's tests."""

from contextlib import contextmanager

import pytest
import torch
from hypothesis import settings

from deform_compat.cuda.requirements import triton_problem

needs_triton = pytest.mark.skipif(triton_problem() is not None, reason=str(triton_problem()))


@contextmanager
def deterministic_mode(warn_only=False):
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextmanager
def fewer_examples(count):
    """Each example costs an interpreted run, or three compilations."""
    settings.register_profile("few", settings.get_profile("seeded"), max_examples=count)
    settings.load_profile("few")
    try:
        yield
    finally:
        settings.load_profile("seeded")
