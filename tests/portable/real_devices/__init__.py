"""Devices that other people wrote. TEST_DEVICE names one; `dev.py devices` sets up the others."""

import os

import pytest

DEVICE = os.environ.get("TEST_DEVICE", "lazy")
on_device = [pytest.mark.real_device(DEVICE), pytest.mark.filterwarnings("error:deform_compat")]


def unless(*devices, reason):
    return pytest.mark.skipif(DEVICE in devices, reason=f"{DEVICE}: {reason}")


needs_autograd = unless("jax", reason="its tensors leave torch's autograd; test_jax.py has JAX's")
