"""What the elements of a stand-in tensor may be, and the arithmetic that is allowed on them.

Plain attention makes a ``Sample`` from a level's ``Pixel`` and the two ``Location``s of a point.
That sample times the ``Weight`` of the same point is a ``Total``, and so is a sum of totals.

An element stands for all the images, queries, heads and channels at once. ``point`` numbers the
points of one query and head, through all the levels.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from deform_compat.rebinding.proof.opaque import UnprovedError

X = 0
Y = 1


@dataclass(frozen=True)
class Pixel:
    """An element of the value. The tensor's axes say which."""


@dataclass(frozen=True)
class Location:
    """One coordinate of a point, as ``scale * location + shift``."""

    point: int
    coordinate: int  # X or Y.
    scale: float = 1
    shift: float = 0


@dataclass(frozen=True)
class Weight:
    point: int


@dataclass(frozen=True, order=True)
class Sample:
    """A level, read at a point."""

    point: int
    level: int


@dataclass(frozen=True)
class Total:
    """A sum of samples, each times its own point's weight."""

    samples: tuple[Sample, ...]


# grid_sample needs ``2 * location - 1``. Code gets there by doubling first, or by centring first.
_GRID_SCALE = 2
_GRID_SHIFT = -1
_ALLOWED_SCALES_AND_SHIFTS = ((2, 0), (1, -0.5), (_GRID_SCALE, _GRID_SHIFT))


def times(first: object, second: object) -> Total | Location:
    if isinstance(first, Sample) and second == Weight(first.point):
        return Total((first,))
    if isinstance(first, Weight) and isinstance(second, Sample):
        return times(second, first)
    if isinstance(first, Location) and isinstance(second, (int, float)):
        return _moved(first, first.scale * second, first.shift * second)
    raise UnprovedError("it has a product of its own")


def plus(first: object, second: object) -> Total | Location:
    if isinstance(first, Location) and isinstance(second, (int, float)):
        return _moved(first, first.scale, first.shift + second)
    if isinstance(first, Total) and second == 0:  # Python's sum() starts from 0.
        return first
    return total((first, second))


def total(parts: Iterable[object]) -> Total:
    samples: list[Sample] = []
    for part in parts:
        if not isinstance(part, Total):
            raise UnprovedError("it has a sum of its own")
        samples += part.samples
    return Total(tuple(samples))


def sample(level: int, x: object, y: object) -> Sample:
    """What ``grid_sample`` reads from a level, at the grid's two coordinates."""
    if isinstance(x, Location) and x == _on_grid(x.point, X) and y == _on_grid(x.point, Y):
        return Sample(x.point, level)
    raise UnprovedError("it samples somewhere else than at its locations")


def _on_grid(point: int, coordinate: int) -> Location:
    return Location(point, coordinate, _GRID_SCALE, _GRID_SHIFT)


def _moved(location: Location, scale: float, shift: float) -> Location:
    if (scale, shift) not in _ALLOWED_SCALES_AND_SHIFTS:
        raise UnprovedError("it moves its locations")
    return replace(location, scale=scale, shift=shift)
