"""channels_last and half types reach the kernel without a converted copy."""

import pytest
import torch

import deform_compat
from deform_compat.operators.calls import converted
from deform_compat.operators.conv.samples import random_conv
from tests.support.calls import ran_on, run
from tests.support.memory import peak_bytes


@pytest.mark.parametrize(
    "form",
    [{"memory_format": torch.channels_last}, {"dtype": torch.float16}, {"dtype": torch.bfloat16}],
    ids=["channels_last", "float16", "bfloat16"],
)
def test_it_takes_no_more_memory_than_contiguous_float32(form, use_threads):
    use_threads(1)
    deform_compat.patch(fast=True)
    plain = random_conv(batch=1, in_channels=32, out_channels=1, size=128, stride=16)
    other = converted(plain, lambda tensor: tensor.to(**form) if tensor.dim() == 4 else tensor)
    other = other._replace(bias=plain.bias.to(other.input.dtype))
    with ran_on("cpu", 2):
        extra = peak_bytes(lambda: run(other)) - peak_bytes(lambda: run(plain))
    assert extra < plain.input.nbytes / 10
