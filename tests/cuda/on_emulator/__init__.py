"""Tests that run compiled kernels on the emulator of tests/cuda/emulator.

They run on sm_90, or on the architecture that EMULATED_GPU names. Their time goes to compiling, so
most of those that need kernels of their own are marked slow. ``python dev.py tritons`` runs them
all, on each architecture and each release of Triton.
"""

import os

import pytest
import torch

from tests.cuda.emulator import library

GPU = os.getenv("EMULATED_GPU", "sm_90")
HAS_TENSOR_CORES = int(GPU.removeprefix("sm_")) >= 80  # Before that, no bfloat16 and no TF32.
DTYPES = (torch.float32, torch.float16, *([torch.bfloat16] if HAS_TENSOR_CORES else []))

_problem = library.emulator_problem()
ON_EMULATOR = [pytest.mark.skipif(_problem is not None, reason=str(_problem))]
if "EMULATED_GPU" in os.environ:  # This run is meant for the emulator.
    library.load_if_possible()
else:
    # The emulator cannot be unloaded, and would stand between later tests and a real GPU.
    ON_EMULATOR.append(pytest.mark.other_process(prepare=library.load_if_possible))
