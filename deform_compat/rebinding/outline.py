"""All that a proof may know of a call. One proof serves every call that has the same outline.

An outline holds no tensor, and none of the sizes that change from call to call. This code runs in
each call, and torch.compile traces it.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from types import FunctionType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from deform_compat.core.device import device_type_of
from deform_compat.core.torch_state import is_autocast_enabled
from deform_compat.rebinding import arguments
from deform_compat.rebinding.arguments import POINTS, SHAPES, VALUE, CopyCall

Container = Literal["list", "tuple", "tensor", "other"]
PackedOutline = tuple[Any, ...]  # Only ``packed`` and ``unpacked`` know what is in it.


class SequenceArgument(NamedTuple):
    """An argument with one member for each level: the shapes, the points or the value's maps."""

    name: str
    container: Container
    length: int


class Option(NamedTuple):
    """An argument whose value the proof may use."""

    name: str
    value: object


class Outline(NamedTuple):
    # These two leave out the first three axes: the batch, the queries and the heads.
    location_axes: tuple[int, ...]
    weight_axes: tuple[int, ...]
    device_type: str
    dtype: torch.dtype | None  # None if the tensors' dtypes differ, or autocast may change one.
    sequences: tuple[SequenceArgument, ...]
    options: tuple[Option, ...]
    unknowns: tuple[str, ...]  # The names of the arguments about which nothing is known.


def outline_of(call: CopyCall, defaults: Mapping[str, object]) -> Outline:
    """``defaults`` has the default of each of the function's parameters."""
    sequences = []
    options = []
    unknowns = []
    if not isinstance(call.value, Tensor):
        sequences.append(SequenceArgument(VALUE, _container_of(call.value), len(call.value)))
    for name, argument in call.others.items():
        if argument is None or type(argument) in (bool, str, FunctionType):
            options.append(Option(name, argument))
        elif name in SHAPES and _has_rows(argument):
            levels = operator.index(len(argument))  # type: ignore[arg-type]
            sequences.append(SequenceArgument(name, _container_of(argument), levels))
        elif name == POINTS and isinstance(argument, (list, tuple)):
            sequences.append(SequenceArgument(name, _container_of(argument), len(argument)))
            options.append(Option(name, _plain_numbers(argument)))
        elif _is_default_number(argument, defaults.get(name)):
            # Any other number may differ in each call, and would need a proof each time.
            options.append(Option(name, defaults[name]))
        else:
            unknowns.append(name)
    device_type = device_type_of(call.locations)
    return Outline(
        location_axes=_plain_numbers(call.locations.shape[3:]),
        weight_axes=_plain_numbers(call.weights.shape[3:]),
        device_type=device_type,
        dtype=_shared_dtype(arguments.tensors_of(call), device_type),
        sequences=tuple(sequences),
        options=tuple(options),
        unknowns=tuple(unknowns),
    )


def packed(outline: Outline) -> PackedOutline:
    """The outline in plain tuples, for a function that is ``constant_under_dynamo``.

    Dynamo in torch 2.14 would hand such a function an empty tuple in place of a named one.
    """
    return (
        outline.location_axes,
        outline.weight_axes,
        outline.device_type,
        outline.dtype,
        tuple([tuple(sequence) for sequence in outline.sequences]),
        tuple([tuple(option) for option in outline.options]),
        outline.unknowns,
    )


def unpacked(fields: PackedOutline) -> Outline:
    outline = Outline(*fields)
    return outline._replace(
        sequences=tuple(SequenceArgument(*sequence) for sequence in outline.sequences),
        options=tuple(Option(*option) for option in outline.options),
    )


def _plain_numbers(counts: Iterable[int]) -> tuple[int, ...]:
    """``operator.index`` turns a compiler's symbolic size into a plain number."""
    return tuple([operator.index(count) for count in counts])


def _has_rows(shapes: object) -> bool:
    """Whether it is a list, a tuple, or a matrix of torch or NumPy."""
    return isinstance(shapes, (list, tuple)) or getattr(shapes, "ndim", None) == 2


def _container_of(sequence: object) -> Container:
    if isinstance(sequence, list):
        return "list"
    if isinstance(sequence, tuple):
        return "tuple"
    if isinstance(sequence, Tensor):
        return "tensor"
    return "other"


def _is_default_number(argument: object, default: object) -> bool:
    return type(default) in (int, float) and type(argument) is type(default) and argument == default


def _shared_dtype(tensors: Sequence[Tensor], device_type: str) -> torch.dtype | None:
    dtype = tensors[0].dtype
    for tensor in tensors:
        if tensor.dtype != dtype:
            return None
    if dtype != torch.float32 and is_autocast_enabled(device_type):
        return None  # Autocast may run one of their steps in another dtype.
    return dtype
