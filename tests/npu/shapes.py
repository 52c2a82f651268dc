"""Calls too large to allocate, for asking about routes."""

import torch

from deform_compat.core.validation import conv_call, make_window


def unallocated_call(batch=1, channels=64, size=(5, 5), kernel=3):
    def expanded(*shape):
        return torch.zeros((), device="npu").expand(shape)

    return conv_call(
        expanded(batch, channels, *size),
        expanded(batch, 2 * kernel**2, *size),
        expanded(channels, channels, kernel, kernel),
        None,
        None,
        make_window((kernel, kernel), 1, kernel // 2, 1),
    )
