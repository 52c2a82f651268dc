"""How far apart the results of two runs of a model are."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

_GRADIENTS_FACTOR = 10  # Gradients may differ by so many times as much as outputs.

# A gradient far below the largest one may be all rounding, as that of a bias before a norm is. So
# its error is measured against a share of the largest: this one, or so many of the dtype's eps.
_NEGLIGIBLE_SHARE = 1e-3
_NEGLIGIBLE_ROUNDINGS = 8

_ALMOST_ZERO = 1e-300  # It keeps a division by zero away.


class Results(NamedTuple):
    """What one run gave. The keys are names for messages, and the tensors are on the CPU."""

    outputs: dict[str, object]  # Tensors and constants.
    gradients: dict[str, Tensor]


class Leeway(NamedTuple):
    """How far apart two runs may be."""

    tolerance: float  # For the outputs.
    eps: float  # That of the coarsest dtype in a deformable layer.
    compares_gradients: bool  # If not, only their presence, shapes and dtypes must agree.


def first_difference(actual: Results, expected: Results, leeway: Leeway) -> str | None:
    """A sentence on the first output or gradient that differs, or None if all agree."""
    difference = _first_among(actual.outputs, expected.outputs, leeway.tolerance, least_scale=0)
    if difference is not None:
        return difference
    largest = max((_magnitude(gradient) for gradient in expected.gradients.values()), default=0)
    negligible = max(_NEGLIGIBLE_SHARE, _NEGLIGIBLE_ROUNDINGS * leeway.eps) * largest
    tolerance = leeway.tolerance * _GRADIENTS_FACTOR if leeway.compares_gradients else None
    return _first_among(actual.gradients, expected.gradients, tolerance, least_scale=negligible)


def _first_among(
    actual: Mapping[str, object],
    expected: Mapping[str, object],
    tolerance: float | None,
    least_scale: float,
) -> str | None:
    for name in {**actual, **expected}:
        if name not in actual or name not in expected:
            return f"the {name} is missing in one of the runs"
        how = _how_it_differs(actual[name], expected[name], tolerance, least_scale)
        if how is not None:
            return f"the {name} {how}"
    return None


def _how_it_differs(
    actual: object, expected: object, tolerance: float | None, least_scale: float
) -> str | None:
    """With no tolerance, the values in a floating-point tensor are not compared."""
    if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
        one_is_a_tensor = isinstance(actual, Tensor) or isinstance(expected, Tensor)
        if one_is_a_tensor or actual != expected:
            return f"is {actual!r:.80}, expected {expected!r:.80}"
        return None

    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return f"is {_described(actual)}, expected {_described(expected)}"

    if not (actual.is_floating_point() or actual.is_complex()):
        wrong = int((actual != expected).sum())
        return f"differs in {wrong} of its {actual.numel()} places" if wrong else None

    if tolerance is None:
        return None
    error = relative_difference(actual, expected, least_scale)
    if error <= tolerance:  # This is false for NaN.
        return None
    return f"is off by {error:.2g} (tolerance {tolerance:.2g})"


def relative_difference(actual: Tensor, expected: Tensor, least_scale: float = 0.0) -> float:
    """In root mean square. It is not finite unless NaN and infinity match in place."""
    actual = _in_real_float64(actual)
    expected = _in_real_float64(expected)
    is_same = (actual == expected) | (actual.isnan() & expected.isnan())
    error = torch.where(is_same, 0, actual - expected)
    return _root_mean_square(error) / max(_magnitude(expected), least_scale, _ALMOST_ZERO)


def _magnitude(values: Tensor) -> float:
    """The root mean square, in which NaN and infinity count as zero."""
    return _root_mean_square(_in_real_float64(values).nan_to_num(nan=0, posinf=0, neginf=0))


def _in_real_float64(values: Tensor) -> Tensor:
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    return values.double()


def _root_mean_square(values: Tensor) -> float:
    if values.numel() == 0:
        return 0.0
    return float(values.square().mean().sqrt())


def _described(tensor: Tensor) -> str:
    return f"{tensor.dtype} in shape {tuple(tensor.shape)}"
