"""Checks on single arguments, shared by the operators and the extensions."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from deform_compat.core.dtypes import FLOAT_DTYPES, HALF_DTYPES, dtype_name
from deform_compat.core.torch_state import is_compiling, missing_bytes, untraced

Sizes = tuple[int, ...]  # one for each axis of an image
AXES = {1: "length", 2: "height, width", 3: "depth, height, width"}

# Of a padded side, a dilated kernel, taps and channels. A position then fits in 32 bits, even with
# an offset of 2**30, which leaves any image.
MOST_SIZE = 2**29
MOST_STEP = 2**31 - 1  # of a stride or a dilation, as in torchvision
MOST_POINTS = 2**16  # of a query, or on the side of a pooling's bin


class ArgumentTypeError(RuntimeError, TypeError, ValueError, AttributeError):
    """An argument of the wrong type or length. torchvision raises each of these for some."""


def as_int(name: str, value: Any, minimum: int, maximum: int = MOST_SIZE) -> int:
    if type(value) is not int and not isinstance(value, torch.SymInt):
        try:
            value = int(operator.index(value))
        except TypeError:
            raise ArgumentTypeError(f"{name} must hold integers, got {value!r}") from None
    if not minimum <= value <= maximum:
        raise RuntimeError(f"{name} must be at least {minimum} and at most {maximum}, got {value}")
    return value  # type: ignore[no-any-return]


def as_sizes(name: str, value: Any, minimum: int, maximum: int = MOST_STEP, rank: int = 2) -> Sizes:
    if isinstance(value, (tuple, list)):
        items = value
    elif isinstance(value, Iterable) and getattr(value, "ndim", 1) != 0:
        items = tuple(value)
    else:
        items = (value,)
    if len(items) not in (1, rank):
        raise ArgumentTypeError(f"{name} must be an integer or ({AXES[rank]}), got {value!r}")
    return tuple([as_int(name, item, minimum, maximum) for item in items]) * (rank // len(items))


def check_tensors(names: Sequence[str], tensors: Sequence[Any], optional: Any = ()) -> None:
    """Each is a dense tensor with its memory, on the device of the first."""
    (first_name, *_), (first, *_) = names, tensors
    for name, tensor in zip(names, tensors):
        if tensor is None and name in optional:
            continue
        if not isinstance(tensor, Tensor):
            raise ArgumentTypeError(
                f"{name} must be a tensor, got {type(tensor).__name__}. "
                f"Check the order of the arguments."
            )
        # Dynamo refuses to read a layout while it traces a backward.
        if not is_compiling() and (tensor.layout != torch.strided or tensor.is_nested):
            kind = "nested" if tensor.is_nested else tensor.layout
            raise RuntimeError(f"{name} must be a dense tensor, got a {kind} one")
        if tensor.device != first.device:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} is on {tensor.device} "
                f"and {first_name} is on {first.device}. Was the model moved or loaded in part?"
            )
    if not is_compiling():
        check_memory(names, tensors)


def check_memory(names: Sequence[str], tensors: Sequence[Tensor | None]) -> None:
    with untraced():
        for name, tensor in zip(names, tensors):
            if tensor is not None and (missing := missing_bytes(tensor)):
                raise RuntimeError(
                    f"{name} has shape {tuple(tensor.shape)}, but its storage is {missing} bytes "
                    f"short of that. Has sharding or offloading freed it?"
                )


def check_rank(name: str, tensor: Tensor, layout: str) -> None:
    """``layout`` names the axes, such as "[batch, channels]"."""
    rank = len(layout.split(","))
    if tensor.dim() != rank:
        shape = tuple(tensor.shape)
        raise RuntimeError(f"{name} must have {rank} dimensions {layout}, got shape {shape}")


def check_dtypes(names: Sequence[str], tensors: Sequence[Any]) -> None:
    """The first holds the data. The others are coordinates, which may be float32 beside a half."""
    (data_name, *_), (data, *_) = names, tensors
    if data.dtype not in FLOAT_DTYPES:
        raise RuntimeError(
            f"{data_name} must be float32, float64, float16 or bfloat16, got "
            f"{dtype_name(data.dtype)}. Convert it with .float()."
        )
    for name, tensor in zip(names, tensors):
        if tensor is None or tensor.dtype == data.dtype:
            continue
        if data.dtype not in HALF_DTYPES or tensor.dtype != torch.float32:
            raise dtype_mismatch(name, tensor, data, data.dtype in HALF_DTYPES)


def dtype_mismatch(name: str, tensor: Tensor, input: Tensor, float32_too: bool) -> RuntimeError:
    return RuntimeError(
        f"{name} is {dtype_name(tensor.dtype)}, expected the input's {dtype_name(input.dtype)}"
        f"{' or float32' if float32_too else ''}. Convert it with .to(), or use torch.autocast."
    )


def check_like(name: str, tensor: Any, like: Tensor, shape: Sequence[int] | None = None) -> None:
    """A buffer or gradient has the device and dtype of ``like``, and by default its shape."""
    check_tensors(("input", name), (like, tensor))
    if tensor.dtype != like.dtype:
        raise dtype_mismatch(name, tensor, like, float32_too=False)
    with untraced():
        expected = tuple(like.shape if shape is None else shape)
        if tuple(tensor.shape) != expected:
            raise RuntimeError(f"{name} has shape {tuple(tensor.shape)}, expected {expected}")
