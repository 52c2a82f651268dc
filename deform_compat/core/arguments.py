"""Checks on single arguments, shared by the operators and the extensions."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor

from deform_compat.core.dtypes import FLOAT_DTYPES, HALF_DTYPES, dtype_name
from deform_compat.core.tensor_kinds import missing_bytes
from deform_compat.core.torch_state import is_compiling, untraced

Sizes = tuple[int, ...]  # It has a number for each axis of an image.
AXES = {1: "length", 2: "height, width", 3: "depth, height, width"}  # For messages, by rank.

# The limit on a padded side, a dilated kernel, the taps and the channels. A position then fits in
# 32 bits, even with an offset of 2**30, which leaves any image.
MOST_SIZE = 2**29
MOST_STEP = 2**31 - 1  # The limit on a stride or a dilation, as in torchvision.
MOST_POINTS = 2**16  # The limit on a query's points, and on those along a side of a pooling's bin.


class ArgumentTypeError(RuntimeError, TypeError, ValueError, AttributeError):
    """An argument has the wrong type or length.

    torchvision raises each of the base classes for some such argument, and programs may catch them.
    """


def as_int(name: str, value: object, minimum: int, maximum: int = MOST_SIZE) -> int:
    """Takes any kind of integer, such as NumPy's. A symbolic one stays symbolic."""
    number: int
    if type(value) is int or isinstance(value, torch.SymInt):
        number = value  # type: ignore[assignment]  # torch itself types a symbolic size as int.
    else:
        try:
            number = int(operator.index(value))  # type: ignore[arg-type]  # This is the test.
        except TypeError:
            raise ArgumentTypeError(f"{name} must hold integers, got {value!r}") from None
    if not minimum <= number <= maximum:
        raise RuntimeError(f"{name} must be at least {minimum} and at most {maximum}, got {number}")
    return number


def as_sizes(
    name: str, value: object, minimum: int, maximum: int = MOST_STEP, rank: int = 2
) -> Sizes:
    """Takes one integer for all the axes, or one for each."""
    items: Sequence[object]
    if isinstance(value, (tuple, list)):
        items = value
    elif isinstance(value, Iterable) and getattr(value, "ndim", 1) != 0:
        items = tuple(value)
    else:
        items = (value,)  # This includes arrays and tensors with no axes, which only seem iterable.
    if len(items) not in (1, rank):
        raise ArgumentTypeError(f"{name} must be an integer or ({AXES[rank]}), got {value!r}")
    sizes = tuple([as_int(name, item, minimum, maximum) for item in items])
    return sizes * rank if len(sizes) == 1 else sizes


def check_tensors(
    names: Sequence[str], tensors: Sequence[object], optional: Collection[str] = ()
) -> None:
    """Checks that each is a dense tensor that has its memory, on the device of the first.

    Those that are named in ``optional`` may be None. The first may not.
    """
    first_device = None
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
        if first_device is None:
            first_device = tensor.device
        elif tensor.device != first_device:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} is on {tensor.device} "
                f"and {names[0]} is on {first_device}. Was the model moved or loaded in part?"
            )
    if not is_compiling():
        check_memory(names, tensors)


def check_memory(names: Sequence[str], tensors: Sequence[object]) -> None:
    """Checks that no tensor reaches past its storage, where a kernel would read freed memory."""
    with untraced():
        for name, tensor in zip(names, tensors):
            if not isinstance(tensor, Tensor):
                continue
            missing = missing_bytes(tensor)
            if missing > 0:
                raise RuntimeError(
                    f"{name} has shape {tuple(tensor.shape)}, but its storage is {missing} bytes "
                    f"short of that. Has sharding or offloading freed it?"
                )


def check_rank(name: str, tensor: Tensor, layout: str) -> None:
    """The tensor must have as many axes as ``layout`` lists, as in "[batch, channels]"."""
    rank = len(layout.split(","))
    if tensor.dim() != rank:
        shape = tuple(tensor.shape)
        raise RuntimeError(f"{name} must have {rank} dimensions {layout}, got shape {shape}")


def check_dtypes(names: Sequence[str], tensors: Sequence[Tensor | None]) -> None:
    """The first tensor holds the data, and the others hold coordinates.

    Coordinates have the data's dtype. Beside data in a half type, they may also be float32.
    """
    data = tensors[0]
    assert data is not None
    if data.dtype not in FLOAT_DTYPES:
        raise RuntimeError(
            f"{names[0]} must be float32, float64, float16 or bfloat16, got "
            f"{dtype_name(data.dtype)}. Convert it with .float()."
        )
    is_half = data.dtype in HALF_DTYPES
    for name, tensor in zip(names, tensors):
        if tensor is None or tensor.dtype == data.dtype:
            continue
        if not is_half or tensor.dtype != torch.float32:
            raise dtype_mismatch(name, tensor, data, float32_too=is_half)


def dtype_mismatch(name: str, tensor: Tensor, input: Tensor, float32_too: bool) -> RuntimeError:
    """The error for a tensor that should have the input's dtype."""
    alternative = " or float32" if float32_too else ""
    return RuntimeError(
        f"{name} is {dtype_name(tensor.dtype)}, expected the input's {dtype_name(input.dtype)}"
        f"{alternative}. Convert it with .to(), or use torch.autocast."
    )


def check_like(name: str, tensor: object, like: Tensor, shape: Sequence[int] | None = None) -> None:
    """Checks that a buffer or a gradient has the device and dtype of ``like``, and this shape.

    The default shape is that of ``like``.
    """
    check_tensors(("input", name), (like, tensor))
    assert isinstance(tensor, Tensor)
    if tensor.dtype != like.dtype:
        raise dtype_mismatch(name, tensor, like, float32_too=False)
    with untraced():
        expected = tuple(like.shape if shape is None else shape)
        if tuple(tensor.shape) != expected:
            raise RuntimeError(f"{name} has shape {tuple(tensor.shape)}, expected {expected}")
