import pytest
import torch

import deform_compat

TARGETS = [
    "cpu",
    pytest.param("npu", marks=pytest.mark.stand_in("npu")),
    pytest.param("lazy", marks=pytest.mark.real_device("lazy")),
]


@pytest.fixture(params=TARGETS)
def target(request):
    """The type of the device that CUDA's work is sent to. The NPU is an emulator."""
    deform_compat.patch(cuda_as=request.param)
    return request.param


@pytest.fixture
def _on_the_cpu():
    deform_compat.patch(cuda_as="cpu")


@pytest.fixture
def _fresh_dynamo():
    torch._dynamo.reset()
    yield
    torch._dynamo.reset()
