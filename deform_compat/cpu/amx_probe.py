"""The calls by which the product in ``kernel/amx.h`` proves itself."""

from typing import Any

import torch

from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.conv.samples import random_conv

_POINTWISE = {"kernel": 1, "padding": 0}
_LAYERS: tuple[dict[str, Any], ...] = (
    # Whole and partial blocks in both directions, added up over several chunks of channels.
    {"in_channels": 96, "out_channels": 72, "size": (9, 13)},
    # Fewer outputs than a register has rows, and a depth that does not fill one.
    {"in_channels": 34, "out_channels": 15, "size": (5, 7), **_POINTWISE},
    {"in_channels": 18, "out_channels": 54, "groups": 3},
    # Enough pixels for the longer tiles.
    {"in_channels": 32, "out_channels": 40, "size": (40, 41), **_POINTWISE},
)


def amx_calls() -> list[ConvCall]:
    return [random_conv(**layer, batch=1, dtype=torch.bfloat16) for layer in _LAYERS]
