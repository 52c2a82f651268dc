"""Time the back ends beside torchvision's own kernel and conv2d."""

from __future__ import annotations

import argparse
import json
import sys
from typing import TYPE_CHECKING

from deform_compat.names import OPERATORS

if TYPE_CHECKING:
    import torch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--operator", choices=OPERATORS, default="conv")
    add("--device", help="default: the accelerator if there is one, else cpu")
    add("--dtype", choices=("float32", "float64", "float16", "bfloat16"), default="float32")
    add("--channels-last", action="store_true", help="the convolution's tensors in that format")
    add("--layers", choices=("models", "other", "all"), default="models", help="a set of layers")
    add("--batch", type=_positive, help="replaces each layer's batch size")
    add("--forward-only", action="store_true", help="skip forward plus backward")
    add("--json", action="store_true", help="one document on stdout; rows go to stderr")

    add = parser.add_argument_group("one layer of your own").add_argument
    add("--shape", type=_shape, metavar="NxCxHxW", help="the input, such as 1x64x128x128")
    add("--out-channels", type=_positive, help="default: as many as the input has")
    add("--kernel", type=_positive, help="default: 3")
    add("--stride", type=_positive, help="default: 1")
    add("--groups", type=_positive, help="default: 1")
    add("--offset-groups", type=_positive, help="default: 1")


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _shape(text: str) -> list[int]:
    sizes = text.lower().replace(",", "x").split("x")
    return [_positive(size) for size in sizes]


def run(arguments: argparse.Namespace) -> int:
    import torch

    from deform_compat.cli.benchmarking.report import FORWARD, TRAINING, run_benchmark
    from deform_compat.cli.benchmarking.selection import select_layers
    from deform_compat.dispatch.functions import FUNCTIONS

    operators = {operator.short_name: operator for operator in FUNCTIONS.values()}
    operator = operators[arguments.operator]
    dtype = getattr(torch, arguments.dtype)
    try:
        layers = select_layers(operator, arguments)
        device = _select_device(arguments.device, dtype)
    except ValueError as error:
        print(f"deform-compat bench: {error}", file=sys.stderr)
        return 2
    report = run_benchmark(
        operator,
        layers,
        device,
        dtype,
        passes=[FORWARD] if arguments.forward_only else [FORWARD, TRAINING],
        progress=sys.stderr if arguments.json else sys.stdout,
        in_channels_last=arguments.channels_last,
    )
    if arguments.json:
        print(json.dumps(report, indent=1))
    return 0


def _select_device(requested: str | None, dtype: torch.dtype) -> torch.device:
    """The device with its index. A ValueError says why it cannot be used."""
    import torch

    from deform_compat.core.device import device_named
    from deform_compat.core.present_devices import load_plugin, present_devices, type_of

    if requested:
        load_plugin(device_named(type_of(requested)), requested=True)
    accelerators = [device for device in present_devices() if type_of(device) != "cpu"]
    default = accelerators[0] if accelerators else "cpu"
    name = requested or default
    try:
        tensor = torch.zeros(1, dtype=dtype, device=name)
        tensor.cpu()  # This fails on a device that holds no data, such as meta.
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        first_line = str(error).partition("\n")[0]
        raise ValueError(f"cannot use {name} in {dtype}: {first_line}") from error
    return tensor.device
