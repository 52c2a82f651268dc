"""The calls of this process, in bounded memory."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable
from typing import NamedTuple

from deform_compat.process.locks import Lock

Shapes = tuple[tuple[int, ...], tuple[int, ...]]  # of the input and of the output

MOST_LAYERS = 256
MOST_SHAPES = 6  # of one layer; with more, they share a row


class Tally:
    """One direction of one row. Where a call goes untimed, the others give its time by its size."""

    def __init__(self) -> None:
        self.calls = self.timed = 0
        self._seconds = self._first_seconds = 0.0
        self._size = self._timed_size = self._first_size = 0

    def count(self, size: int) -> None:
        self.calls += 1
        self._size += size

    def add_time(self, size: int, seconds: float) -> None:
        if not self.timed:
            self._first_seconds, self._first_size = seconds, size
        self.timed += 1
        self._seconds += seconds
        self._timed_size += size

    @property
    def seconds(self) -> float:
        seconds, size = self._seconds, self._timed_size
        if self.timed > 1:  # the first call may have compiled a kernel
            seconds, size = seconds - self._first_seconds, size - self._first_size
        return self._seconds + seconds * (self._size - self._timed_size) / max(size, 1)


class Tallies(NamedTuple):
    forward: Tally
    backward: Tally


class Entry:
    """A kind of call, whatever its batch and image size."""

    def __init__(self, operator: str, dtype: str, backend: str, device: str) -> None:
        self.operator, self.dtype, self.backend, self.device = operator, dtype, backend, device
        self.notes: list[str] | None = None  # on its route, once a call has come with one
        self.by_shapes: dict[Shapes | None, Tallies] = {}  # None has all that found no room
        self.common: Shapes | None = None  # with -1 for each size that varies

    def tallies(self, shapes: Shapes) -> Tallies:
        if shapes in self.by_shapes:
            return self.by_shapes[shapes]
        input, output = (
            tuple(size if size == other else -1 for size, other in zip(*pair))
            for pair in zip(shapes, self.common or shapes)
        )
        self.common = input, output
        key = shapes if len(self.by_shapes) < MOST_SHAPES else None
        return self.by_shapes.setdefault(key, Tallies(Tally(), Tally()))


lock = Lock()
layers: dict[Hashable, Entry] = {}


def layer_for(kind: Hashable, broad_kind: Hashable, make: Callable[[bool], Entry]) -> Entry:
    """Once the ledger is full, new kinds go by ``broad_kind``. ``make`` is told which it is."""
    exact = kind in layers or len(layers) < MOST_LAYERS
    key = kind if exact else broad_kind
    if key not in layers:
        layers[key] = make(exact)
    return layers[key]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=layers.clear)
