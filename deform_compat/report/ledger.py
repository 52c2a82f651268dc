"""The calls of this process, in bounded memory.

The ledger has an ``Entry`` for each layer. An entry has ``Tallies`` for each pair of shapes, which
are one ``Tally`` for the forward and one for the backward.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable
from typing import NamedTuple

from deform_compat.process.locks import Lock

Shape = tuple[int, ...]
Shapes = tuple[Shape, Shape]  # of the input and of the output

MOST_LAYERS = 256
MOST_SHAPES = 6  # A layer with more pairs of shapes than this gets one row for them all.
VARIES = -1  # It stands for a size that differs between a layer's calls.


class Tally:
    """Counts calls and their time. A call's size is the number of values in its output."""

    def __init__(self) -> None:
        self.calls = 0
        self.timed = 0  # how many of the calls were timed
        self._size = 0
        self._timed_size = 0
        self._timed_seconds = 0.0
        self._first_size = 0
        self._first_seconds = 0.0

    def count(self, size: int) -> None:
        self.calls += 1
        self._size += size

    def add_time(self, size: int, seconds: float) -> None:
        """Adds the time of a call that ``count`` has counted."""
        if self.timed == 0:
            self._first_size = size
            self._first_seconds = seconds
        self.timed += 1
        self._timed_size += size
        self._timed_seconds += seconds

    @property
    def seconds(self) -> float:
        """The time of all calls. That of the untimed ones is estimated from their size."""
        untimed_size = self._size - self._timed_size
        return self._timed_seconds + untimed_size * self._seconds_per_value()

    def _seconds_per_value(self) -> float:
        seconds = self._timed_seconds
        size = self._timed_size
        if self.timed > 1:  # The first call may have compiled a kernel, so it is left out.
            seconds -= self._first_seconds
            size -= self._first_size
        return seconds / max(size, 1)


class Tallies(NamedTuple):
    forward: Tally
    backward: Tally


class Entry:
    """A kind of call, whatever its batch and image size."""

    def __init__(self, operator: str, dtype: str, backend: str, device: str) -> None:
        self.operator = operator
        self.dtype = dtype
        self.backend = backend
        self.device = device
        self.notes: list[str] | None = None  # about its route, once a call has come with one
        self.by_shapes: dict[Shapes, Tallies] = {}
        self.overflow: Tallies | None = None  # for the shapes that found no room in by_shapes
        self.common_shapes: Shapes = ((), ())  # with VARIES where the calls differ

    def tallies(self, shapes: Shapes) -> Tallies:
        """Finds or makes the tallies for a call with these shapes."""
        if shapes in self.by_shapes:
            return self.by_shapes[shapes]
        self._update_common_shapes(shapes)
        if len(self.by_shapes) < MOST_SHAPES:
            self.by_shapes[shapes] = Tallies(Tally(), Tally())
            return self.by_shapes[shapes]
        if self.overflow is None:
            self.overflow = Tallies(Tally(), Tally())
        return self.overflow

    def _update_common_shapes(self, shapes: Shapes) -> None:
        if not self.by_shapes:
            self.common_shapes = shapes
            return
        input, output = shapes
        common_input, common_output = self.common_shapes
        self.common_shapes = (_in_common(input, common_input), _in_common(output, common_output))


def _in_common(shape: Shape, other: Shape) -> Shape:
    return tuple(size if size == other_size else VARIES for size, other_size in zip(shape, other))


lock = Lock()  # It guards ``layers`` and everything in it.
layers: dict[Hashable, Entry] = {}


def layer_for(kind: Hashable, broad_kind: Hashable, make: Callable[[bool], Entry]) -> Entry:
    """Finds the entry for a kind of call, or adds the one that ``make(is_exact)`` returns.

    Once the ledger is full, new kinds share the entry of their ``broad_kind``, which is not exact.
    """
    is_exact = kind in layers or len(layers) < MOST_LAYERS
    key = kind if is_exact else broad_kind
    if key not in layers:
        layers[key] = make(is_exact)
    return layers[key]


if hasattr(os, "register_at_fork"):  # A forked child reports only its own calls.
    os.register_at_fork(after_in_child=layers.clear)
