"""What the elements of a stand-in tensor may be, and the arithmetic that is allowed on them.

``point`` numbers a query's points through all the levels.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from deform_compat.rebinding.proof.opaque import UnprovedError


@dataclass(frozen=True)
class Pixel:
    """An element of the value. The tensor's axes say which."""


@dataclass(frozen=True)
class Location:
    """``scale * location + shift``."""

    point: int
    coordinate: int  # 0 for x, and 1 for y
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


# The scale and the shift that grid_sample needs, and the steps by which code gets there.
_GRID = (2, -1)
_ON_THE_WAY = ((2, 0), (1, -0.5), _GRID)


def times(first: object, second: object) -> object:
    if isinstance(first, Sample) and second == Weight(first.point):
        return Total((first,))
    if isinstance(first, Weight) and isinstance(second, Sample):
        return times(second, first)
    if isinstance(first, Location) and isinstance(second, (int, float)):
        return _moved(first, first.scale * second, first.shift * second)
    raise UnprovedError("it has a product of its own")


def plus(first: object, second: object) -> object:
    if isinstance(first, Location) and isinstance(second, (int, float)):
        return _moved(first, first.scale, first.shift + second)
    if isinstance(first, Total) and second == 0:  # where Python's sum() starts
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
    if isinstance(x, Location) and (x, y) == tuple(Location(x.point, k, *_GRID) for k in (0, 1)):
        return Sample(x.point, level)
    raise UnprovedError("it samples somewhere else than at its locations")


def _moved(location: Location, scale: float, shift: float) -> Location:
    if (scale, shift) not in _ON_THE_WAY:
        raise UnprovedError("it moves its locations")
    return replace(location, scale=scale, shift=shift)
