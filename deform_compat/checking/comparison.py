"""The pass rule: how far a result is from what is expected, and how far it may be."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deform_compat.checking.expectation import Expectation, largest_magnitude, place_of
from deform_compat.checking.reference import Results
from deform_compat.checking.tolerances import kink_distance, tolerance
from deform_compat.core.device import device_of
from deform_compat.core.dtypes import working_dtype
from deform_compat.core.private import autocast_off
from deform_compat.operators.backend import AnyBackend, Rounding, run_backward
from deform_compat.operators.base import Call, Crop, whole
from deform_compat.operators.calls import converted, describe, differentiable
from deform_compat.operators.draw import Draw, random_grad

_NEAR_OVERFLOW = 0.99  # Above this share of its largest value, a dtype may rightly overflow.


class Difference(NamedTuple):
    """How far one result is from the reference."""

    name: str  # Such as "output" or "grad_input".
    error: float
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        return f"{self.name} is off by {self.error:.2g} (tolerance {self.tolerance:.2g})"


def relative_error(
    actual: Tensor, expected: Tensor, ignore: Tensor | None = None, least_scale: float = 0.0
) -> float:
    """The largest error, divided by the largest expected value or by ``least_scale``.

    It is infinite unless the shapes are equal, and both tensors are finite in the same places.
    Errors do not count where ``ignore`` is true.
    """
    if actual.shape != expected.shape:
        return math.inf
    limits = torch.finfo(actual.dtype)
    actual = actual.detach().cpu()
    expected = expected.detach().cpu()
    expected = expected.to(torch.promote_types(working_dtype(actual.dtype), expected.dtype))
    error = actual - expected

    should_be_finite = expected.isfinite()
    if not should_be_finite.all():
        error_elsewhere = torch.where(actual.isfinite(), math.inf, 0.0)
        error = torch.where(should_be_finite, error, error_elsewhere)
        expected = expected.masked_fill(~should_be_finite, 0)

    largest_expected = largest_magnitude(expected)
    if largest_expected > _NEAR_OVERFLOW * limits.max:
        error.masked_fill_(expected.abs() > _NEAR_OVERFLOW * limits.max, 0)
    if ignore is not None:
        error.masked_fill_(ignore, 0)

    largest_error = largest_magnitude(error)
    if math.isnan(largest_error):
        return math.inf
    # Below the smallest normal number, rounding is absolute.
    scale = max(min(largest_expected, limits.max), least_scale, limits.tiny)
    return largest_error / scale


def compare(
    call: Call,
    results: Results,
    grad: Tensor | None,
    rounding: Rounding,
    crops: Sequence[Crop] = (),
) -> list[Difference]:
    """Holds each of a call's results to the reference.

    Args:
        results: the output, any of the gradients, or both.
        grad: the output's gradient, from which the others were computed.
        rounding: what the code that gave the results rounds more coarsely than the dtype.
        crops: the only parts to check. ``grad`` must be zero outside them.
    """
    if crops:
        return _compare_crops(call, results, grad, rounding, crops)
    device_set_aside = device_of(call.input).set_aside()
    if device_set_aside is None:
        return _compare_crops(call, results, grad, rounding, whole(call))

    # This device's modes would take the reference over. Its tensors need them to reach the CPU.
    call = converted(call, Tensor.cpu)
    grad = None if grad is None else grad.cpu()
    results = {name: result.cpu() for name, result in results.items()}
    with device_set_aside:
        return _compare_crops(call, results, grad, rounding, whole(call))


def _compare_crops(
    call: Call, results: Results, grad: Tensor | None, rounding: Rounding, crops: Sequence[Crop]
) -> list[Difference]:
    expectation = Expectation(crops, grad, kink_distance(call, rounding))
    differences = []
    for name, result in results.items():
        if result.numel() == 0:
            continue
        # Under autocast, a result may be rounded to a coarser dtype than the input's.
        allowed = max(
            tolerance(call, rounding, call.input.dtype), tolerance(call, rounding, result.dtype)
        )
        error = _error_of(name, result, expectation, allowed)
        label = name if name == "output" else f"grad_{name}"
        differences.append(Difference(label, error, allowed))
    return differences


def _error_of(name: str, result: Tensor, expectation: Expectation, allowed: float) -> float:
    actual, expected, kinks = expectation.beside(name, result)
    error = relative_error(actual, expected, ignore=kinks)
    if allowed < error < math.inf:
        # Rounding follows the size of a sum's terms. On a flat image, say, the sum is far smaller.
        scale = expectation.uncancelled_scale(name)
        lenient_error = relative_error(actual, expected, ignore=kinks, least_scale=scale)
        if lenient_error <= allowed:
            return lenient_error
    return error


def measure(backend: AnyBackend, call: Call, backward: bool = True) -> list[Difference]:
    """Runs a back end directly, and holds it to the edge rule and the rounding that it declares."""
    grad = random_grad(call) if backward else None
    with torch.no_grad(), autocast_off():
        output, kept = backend.forward_keeping(call)
        results = {"output": output}
        if grad is not None:
            results.update(run_backward(backend, call, grad, differentiable(call), kept))
        return compare(backend.with_own_edge_rule(call), results, grad, backend.rounding(call))


def crop_grad(call: Call, crops: Sequence[Crop]) -> Tensor:
    """A seeded gradient for the output, which is zero outside the crops."""
    draw = Draw(seed=0, device="cpu")
    grad = call.input.new_zeros(call.output_shape)
    for crop in crops:
        # The values run from -0.5 to 1. They are mostly positive, so that sums do not cancel.
        values = draw(crop.call.output_shape, torch.float32, 0.75) + 0.25
        grad[place_of(crop, "output")].copy_(values.to(grad.dtype))
    return grad


def mismatch(culprit: str, call: Call, differences: Iterable[Difference]) -> str | None:
    """The text that blames ``culprit`` for the results that are wrong, or None if none is."""
    wrong = [str(difference) for difference in differences if not difference.ok]
    if not wrong:
        return None
    options = zip(call.operator.option_names, call.operator.options_of(call))
    settings = ", ".join(f"{name} {value}" for name, value in options)
    heading = f"{culprit} gives wrong results for {describe(call)}, {settings}:"
    return "\n  ".join([heading, *wrong])
