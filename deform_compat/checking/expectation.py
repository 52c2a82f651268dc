"""What the reference expects of a call, put together from the call's crops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from deform_compat.checking.reference import Results, expected_results
from deform_compat.core.dtypes import working_dtype
from deform_compat.operators.base import Call, Crop, Place
from deform_compat.operators.draw import Draw

if TYPE_CHECKING:
    from types import EllipsisType


class Comparable(NamedTuple):
    """One result, and what it should be. All three have one shape."""

    actual: Tensor
    expected: Tensor
    kinks: Tensor | None  # True where rounding decides a gradient, so that any value may be right.


class _Part(NamedTuple):
    """What is known of one crop."""

    crop: Crop
    grad: Tensor | None  # Its part of the output's gradient.
    expected: Results
    kinks: dict[str, Tensor]


class Expectation:
    """Runs the reference on each crop. ``grad`` is the whole output's, and zero outside them."""

    def __init__(self, crops: Sequence[Crop], grad: Tensor | None, kink_distance: float) -> None:
        self._parts = [_part_for(crop, grad, kink_distance) for crop in crops]
        self._uncancelled: list[Results] = []  # It is computed only if it is asked for.

    def beside(self, name: str, actual: Tensor) -> Comparable:
        """Lines up the whole call's output, or one of its gradients, with what is expected."""
        places = [place_of(part.crop, name) for part in self._parts]
        pieces = [part.expected[name] for part in self._parts]
        if len(places) == 1 and places[0] is Ellipsis:
            (expected,) = pieces
        elif name == "output":
            # Nothing is known of the output outside the crops, so that is left out.
            actual = torch.cat([actual[place].cpu().flatten() for place in places])
            expected = torch.cat([piece.flatten() for piece in pieces])
        else:
            # Crops may read the same pixels or weights, so their gradients add up.
            expected = _summed(pieces, places, actual.shape, working_dtype(actual.dtype))

        masks = [part.kinks[name] for part in self._parts if name in part.kinks]
        kinks = _summed(masks, places, actual.shape, torch.bool) if masks else None
        return Comparable(actual, expected, kinks)

    def uncancelled_scale(self, name: str) -> float:
        """How large a result would be if the terms of its sums did not cancel."""
        if not self._uncancelled:
            self._uncancelled = [
                expected_results(_with_random_signs(part.crop.call), part.grad)
                for part in self._parts
            ]
        return max(
            largest_magnitude(results[name].nan_to_num(nan=0, posinf=0, neginf=0))
            for results in self._uncancelled
        )


def place_of(crop: Crop, name: str) -> Place | EllipsisType:
    """The crop's index in a tensor of the whole call. It has all of a tensor that was not cut."""
    return crop.places.get(name, ...)


def largest_magnitude(values: Tensor) -> float:
    if values.numel() == 0:
        return 0.0
    return float(torch.linalg.vector_norm(values, math.inf))


def _part_for(crop: Crop, grad: Tensor | None, kink_distance: float) -> _Part:
    if grad is None:
        return _Part(crop, grad=None, expected=expected_results(crop.call, None), kinks={})
    own_grad = grad[place_of(crop, "output")]
    expected = expected_results(crop.call, own_grad)
    return _Part(crop, own_grad, expected, crop.call.operator.kinks(crop.call, kink_distance))


def _summed(
    pieces: Sequence[Tensor],
    places: Sequence[Place | EllipsisType],
    shape: torch.Size,
    dtype: torch.dtype,
) -> Tensor:
    total = torch.zeros(shape, dtype=dtype, device="cpu")
    for piece, place in zip(pieces, places):
        total[place] += piece
    return total


def _with_random_signs(call: Call) -> Call:
    """The same call with a random sign on each value of the tensor that it samples."""
    noise = Draw(seed=2, device="cpu")(call.input.shape, torch.float32)
    signs = (noise > 0) * 2 - 1  # Each is 1 or -1.
    input, *others = call.tensors
    assert input is not None
    return call.with_tensors([input.cpu() * signs, *others])
