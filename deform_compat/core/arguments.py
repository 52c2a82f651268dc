"""Checks on single arguments, shared by both operators."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from deform_compat.core.calls import FLOAT_DTYPES, HALF_DTYPES, Pair, Window, dtype_name
from deform_compat.core.torch_state import is_compiling

_INT_LIMIT = 2**31 - 1


class ArgumentTypeError(RuntimeError, TypeError, ValueError, AttributeError):
    """An argument of the wrong type or length. torchvision raises each of these for some."""


def as_int(name: str, value: Any, minimum: int) -> int:
    if type(value) is not int and not isinstance(value, torch.SymInt):
        try:
            value = int(operator.index(value))
        except TypeError:
            raise ArgumentTypeError(f"{name} must hold integers, got {value!r}") from None
    if not minimum <= value <= _INT_LIMIT:
        raise RuntimeError(f"{name} must be at least {minimum} and below 2**31, got {value}")
    return value  # type: ignore[no-any-return]


def as_pair(name: str, value: Any, minimum: int) -> Pair:
    if isinstance(value, (tuple, list)):
        items = value
    elif isinstance(value, Iterable) and getattr(value, "ndim", 1) != 0:
        items = tuple(value)
    else:
        items = (value,)
    if len(items) not in (1, 2):
        raise ArgumentTypeError(f"{name} must be an integer or (height, width), got {value!r}")
    return as_int(name, items[0], minimum), as_int(name, items[-1], minimum)


def check_tensors(
    names: Sequence[str], tensors: Sequence[Any], optional: Sequence[str] = ()
) -> None:
    """Each is a dense tensor on the device of the first."""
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
        if tensor.device != tensors[0].device:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} is on {tensor.device} "
                f"and {names[0]} is on {tensors[0].device}. Was the model moved or loaded in part?"
            )


def check_rank(name: str, tensor: Tensor, layout: str) -> None:
    if tensor.dim() != 4:
        raise RuntimeError(
            f"{name} must have 4 dimensions {layout}, got shape {tuple(tensor.shape)}"
        )


def check_dtypes(input: Tensor, offset: Tensor, mask: Tensor | None) -> None:
    if input.dtype not in FLOAT_DTYPES:
        raise RuntimeError(
            f"input must be float32, float64, float16 or bfloat16, got {dtype_name(input.dtype)}. "
            f"Convert it with .float()."
        )
    for name, tensor in (("offset", offset), ("mask", mask)):
        if tensor is None or tensor.dtype == input.dtype:
            continue
        if input.dtype not in HALF_DTYPES or tensor.dtype != torch.float32:
            raise dtype_mismatch(name, tensor, input, input.dtype in HALF_DTYPES)


def dtype_mismatch(name: str, tensor: Tensor, input: Tensor, float32_too: bool) -> RuntimeError:
    return RuntimeError(
        f"{name} is {dtype_name(tensor.dtype)}, expected the input's {dtype_name(input.dtype)}"
        f"{' or float32' if float32_too else ''}. Convert it with .to(), or use torch.autocast."
    )


def check_grid(name: str, found: tuple[int, ...], batch: int, image: Pair, window: Window) -> None:
    """``found`` is the (batch, height, width) of a tensor with one entry per output pixel."""
    size = window.output_size(*image)
    if min(size) <= 0:
        raise RuntimeError(
            f"Calculated output size too small: {size} from input size {image} and {window}. "
            f"The padded input is smaller than the dilated kernel."
        )
    if found[0] != batch:
        raise RuntimeError(f"invalid batch size of {name}: got {found[0]}, the input has {batch}")
    if found[1:] != size:
        raise RuntimeError(
            f"{name} has height and width {found[1:]}, expected the output's {size}, from input "
            f"size {image} and {window}. The layer that predicts {name} needs the same window."
        )
