"""Writes what a user of one release may have stored. Run it with that release on the path:

PYTHONPATH=OLD_CHECKOUT python tests/support/stored/make.py tests/support/stored/VERSION.pickle
"""

import pickle
import sys
from importlib import import_module

import torch
import torchvision
from torch import fx

import deform_compat


def examples():
    """Each one's name, function or layer, and arguments."""
    maps, pixels = torch.rand(1, 4, 3, 3), torch.rand(1, 9, 16)
    conv = maps, torch.rand(1, 2, 3, 3), torch.rand(2, 4, 1, 1)
    yield "deform_conv2d", deform_compat.deform_conv2d, conv
    yield "patched function", torchvision.ops.deform_conv2d, conv
    layers = {
        "DeformConv2d": (torchvision.ops.DeformConv2d(4, 2, 1), conv[:2]),
        "DCN": (import_module("dcn_v2").DCN(4, 2, 3, 1, 1), (maps,)),
        "DCNv4": (import_module("DCNv4").DCNv4(16, group=1), (pixels, (3, 3))),
    }
    yield from ((name, *pair) for name, pair in layers.items())
    yield "fx of DCN", fx.symbolic_trace(layers["DCN"][0]), (maps,)
    functions = {
        "deform_conv2d": (lambda x, o, w: torchvision.ops.deform_conv2d(x, o, w), conv),
        "deform_aggregate": (
            lambda x, o, m: deform_compat.deform_aggregate(x, o, m, kernel_size=1),
            tuple(torch.rand(1, 3, 3, channels) for channels in (4, 2, 1)),
        ),
        "deform_attention": (
            lambda v, xy, w: deform_compat.deform_attention(v, [(3, 3)], xy, w),
            (torch.rand(1, 9, 2, 2), torch.rand(1, 2, 2, 1, 2, 2), torch.rand(1, 2, 2, 1, 2)),
        ),
    }
    for name, (function, arguments) in functions.items():
        if hasattr(deform_compat, name):
            yield f"fx of {name}", fx.symbolic_trace(function), arguments


if __name__ == "__main__":
    torch.manual_seed(0)
    deform_compat.patch(extensions=True)
    with torch.no_grad():
        stored = {name: (one, arguments, one(*arguments)) for name, one, arguments in examples()}
    with open(sys.argv[1], "wb") as file:
        pickle.dump(stored, file)
