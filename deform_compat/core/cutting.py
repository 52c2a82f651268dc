"""Cuts lengths and tensors into parts."""

from collections.abc import Sequence

from torch import Tensor


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


def even_slices(length: int, longest: int) -> list[slice]:
    count = ceil_div(length, longest)
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]


def split(values: Tensor, lengths: Sequence[int], axis: int) -> list[Tensor]:
    """``Tensor.split`` and ``chunk`` do not work on the lazy device."""
    return [values.narrow(axis, sum(lengths[:n]), length) for n, length in enumerate(lengths)]
