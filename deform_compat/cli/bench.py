"""Time the back ends beside torchvision's own kernel and conv2d."""

import argparse
import json
import sys
from typing import Any

from deform_compat.names import OPERATORS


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


def _layers(arguments: argparse.Namespace) -> dict[str, dict[str, Any]]:
    from deform_compat.cli.benchmarking import layers

    operator = arguments.operator
    names = ("out_channels", "kernel", "stride", "groups", "offset_groups")
    given = {name: value for name in names if (value := getattr(arguments, name))}
    if arguments.channels_last and operator != "conv":
        raise ValueError(f"--channels-last is for conv, not {operator}")
    if arguments.shape:
        if len(arguments.shape) != (count := {"conv1d": 3, "conv3d": 5}.get(operator, 4)):
            raise ValueError(f"--shape needs {count} sizes: the batch, channels and the image's")
        batch, channels, *size = arguments.shape
        outputs = given.pop("out_channels", channels)
        for field in ("groups", "offset_groups"):
            if channels % given.get(field, 1):
                raise ValueError(f"--{field.replace('_', '-')} must divide the {channels} channels")
        if outputs % given.get("groups", 1):
            raise ValueError(f"--groups must divide the {outputs} output channels")
        if operator.startswith("conv"):
            layer = layers.conv(batch, channels, outputs, *size, **given)
        elif operator == "aggregate":
            given.pop("offset_groups", None)
            layer = layers.aggregate(batch, channels, *size, **given)
        else:
            raise ValueError(f"--shape does not describe a layer of {operator}")
        found = {"x".join(map(str, arguments.shape)): layer}
    elif given:
        raise ValueError(f"--{next(iter(given)).replace('_', '-')} needs --shape")
    elif operator not in layers.MODELS:
        raise ValueError(f"{operator} has no benchmark")
    else:
        models, other = layers.MODELS[operator], layers.OTHER.get(operator, {})
        sets = {"models": models, "other": other or models, "all": models | other}
        found = sets[arguments.layers]
    return {name: {**one, "batch": arguments.batch or one["batch"]} for name, one in found.items()}


def run(arguments: argparse.Namespace) -> int:
    import torch

    from deform_compat.cli.benchmarking.report import FORWARD, TRAINING, run_benchmark
    from deform_compat.cli.devices import load_plugin, present_devices
    from deform_compat.core.device import device_named
    from deform_compat.dispatch.functions import FUNCTIONS

    operator = next(one for one in FUNCTIONS.values() if one.short_name == arguments.operator)
    dtype = getattr(torch, arguments.dtype)
    try:
        layers = _layers(arguments)
    except ValueError as error:
        print(f"deform-compat bench: {error}", file=sys.stderr)
        return 2
    load_plugin(device_named(str(arguments.device).partition(":")[0]), requested=True)
    present = [torch.device(device) for device in present_devices()]
    name = arguments.device or next((str(d) for d in present if d.type != "cpu"), "cpu")
    try:
        device = torch.zeros(1, dtype=dtype, device=name).cpu().new_empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        print(f"deform-compat bench: cannot use {name} in {dtype}: {cause}", file=sys.stderr)
        return 2
    passes = [FORWARD] if arguments.forward_only else [FORWARD, TRAINING]
    progress = sys.stderr if arguments.json else sys.stdout
    report = run_benchmark(
        operator, layers, device, dtype, passes, progress, in_channels_last=arguments.channels_last
    )
    if arguments.json:
        print(json.dumps(report, indent=1))
    return 0
