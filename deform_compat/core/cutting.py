"""Cuts lengths and tensors into parts."""

from collections.abc import Sequence

from torch import Tensor


def ceil_div(total: int, part: int) -> int:
    """``total / part``, rounded up without the use of a float."""
    return -(-total // part)


def even_slices(length: int, longest: int) -> list[slice]:
    """The fewest slices of at most ``longest`` that cover ``length``. They differ by at most 1."""
    count = ceil_div(length, longest)
    return [slice(length * part // count, length * (part + 1) // count) for part in range(count)]


def split(values: Tensor, lengths: Sequence[int], axis: int) -> list[Tensor]:
    """Stands for ``Tensor.split`` and ``chunk``, which do not work on the lazy device."""
    parts = []
    start = 0
    for length in lengths:
        parts.append(values.narrow(axis, start, length))
        start = start + length  # Under torch.jit.trace this may be a tensor, which += would change.
    return parts
