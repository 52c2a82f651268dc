"""Turns the options of ``bench`` into layers. A ValueError says what is wrong with them."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from deform_compat.cli.benchmarking import layers
from deform_compat.cli.benchmarking.layers import Layer, Layers
from deform_compat.operators.aggregate import AGGREGATE
from deform_compat.operators.base import AnyOperator
from deform_compat.operators.calls import joined_by_x
from deform_compat.operators.conv import CONV, CONV3D, Conv

# Beside --shape, these describe the user's own layer.
_LAYER_OPTIONS = ("out_channels", "kernel", "stride", "groups", "offset_groups")


def select_layers(operator: AnyOperator, arguments: argparse.Namespace) -> Layers:
    if arguments.channels_last and operator not in (CONV, CONV3D):
        raise ValueError(f"--channels-last is for conv and conv3d, not {operator.short_name}")
    given = [name for name in _LAYER_OPTIONS if getattr(arguments, name) is not None]
    if arguments.shape:
        options = {name: getattr(arguments, name) for name in given}
        selected = {joined_by_x(arguments.shape): _own_layer(operator, arguments.shape, options)}
    elif given:
        raise ValueError(f"{_flag(given[0])} needs --shape")
    else:
        selected = _set_of_layers(operator, arguments.layers)
    if arguments.batch is None:
        return selected
    return {name: {**layer, "batch": arguments.batch} for name, layer in selected.items()}


def _set_of_layers(operator: AnyOperator, which: str) -> Layers:
    if operator.short_name not in layers.MODELS:
        raise ValueError(f"{operator.short_name} has no benchmark")
    models = layers.MODELS[operator.short_name]
    other = layers.OTHER.get(operator.short_name, {})
    if which == "all":
        return models | other
    if which == "other" and other:
        return other
    return models


def _own_layer(operator: AnyOperator, shape: Sequence[int], options: dict[str, int]) -> Layer:
    """``options`` has those of ``_LAYER_OPTIONS`` that the user gave."""
    rank = operator.rank if isinstance(operator, Conv) else 2
    if len(shape) != rank + 2:
        raise ValueError(f"--shape needs {rank + 2} sizes: the batch, channels and the image's")
    batch, channels, *image_size = shape
    options = dict(options)
    out_channels = options.pop("out_channels", channels)
    for name in ("groups", "offset_groups"):
        if channels % options.get(name, 1) != 0:
            raise ValueError(f"{_flag(name)} must divide the {channels} channels")
    if out_channels % options.get("groups", 1) != 0:
        raise ValueError(f"--groups must divide the {out_channels} output channels")

    if isinstance(operator, Conv):
        return layers.conv(batch, channels, out_channels, *image_size, **options)
    if operator is AGGREGATE:
        options.pop("offset_groups", None)  # An aggregation has only one kind of group.
        return layers.aggregate(batch, channels, *image_size, **options)
    raise ValueError(f"--shape does not describe a layer of {operator.short_name}")


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")
