"""Calls too large to allocate, for asking about routes."""

import torch

from deform_compat.operators.conv import CONV
from deform_compat.operators.conv.call import ConvOptions, ConvTensors


def unallocated_call(batch=1, channels=64, size=(5, 5), kernel=3):
    def expanded(*shape):
        return torch.zeros((), device="npu").expand(shape)

    tensors = (
        expanded(batch, channels, *size),
        expanded(batch, 2 * kernel**2, *size),
        expanded(channels, channels, kernel, kernel),
        None,
        None,
    )
    return CONV.validate(
        ConvTensors(*tensors), ConvOptions(1, kernel // 2, 1, zero_edge=False, fast=False)
    )
