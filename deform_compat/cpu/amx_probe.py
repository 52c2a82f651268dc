"""The calls by which the product in ``kernel/amx.h`` proves itself."""

import functools

import torch

from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.conv.samples import random_conv


def amx_calls() -> list[ConvCall]:
    layer = functools.partial(random_conv, batch=1, dtype=torch.bfloat16)
    return [
        # Whole and partial panels in both directions, added up over several chunks.
        layer(in_channels=96, out_channels=72, size=(9, 13)),
        # Fewer outputs than a register has rows, and a depth that does not fill one.
        layer(in_channels=34, out_channels=15, size=(5, 7), kernel=1, padding=0),
        layer(in_channels=18, out_channels=54, groups=3),
        # Enough pixels for the longer tiles.
        layer(in_channels=32, out_channels=40, size=(40, 41), kernel=1, padding=0),
    ]
