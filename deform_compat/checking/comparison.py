"""The pass rule: how far a result is from what is expected, and how far it may be."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deform_compat.checking.reference import expected_results
from deform_compat.checking.tolerances import kink_distance, tolerance
from deform_compat.core.device import device_of
from deform_compat.core.dtypes import working_dtype
from deform_compat.core.private import autocast_off
from deform_compat.operators import base
from deform_compat.operators.backend import Backend, Rounding, run_backward
from deform_compat.operators.base import Call, Crop, Gradients, converted, differentiable, whole
from deform_compat.operators.draw import Draw, random_grad


class Difference(NamedTuple):
    name: str  # "output", "grad_input", ...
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
    """The largest error over the largest expected value. NaN and infinity must match in place."""
    if actual.shape != expected.shape:
        return math.inf
    limits = torch.finfo(actual.dtype)
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    expected = expected.to(torch.promote_types(working_dtype(actual.dtype), expected.dtype))
    error, finite = actual - expected, expected.isfinite()
    if not finite.all():
        error = torch.where(finite, error, torch.where(actual.isfinite(), math.inf, 0.0))
        expected = expected.masked_fill(~finite, 0)
    scale = _largest(expected)
    if scale > 0.99 * limits.max:  # the dtype may rightly overflow there
        error.masked_fill_(expected.abs() > 0.99 * limits.max, 0)
    largest = _largest(error if ignore is None else error.masked_fill_(ignore, 0))
    # Below the smallest normal number, rounding is absolute.
    scale = max(min(scale, limits.max), least_scale, limits.tiny)
    return math.inf if math.isnan(largest) else largest / scale


def compare(
    call: Call,
    results: Gradients,
    grad: Tensor | None,
    rounding: Rounding,
    crops: Sequence[Crop] = (),
) -> list[Difference]:
    """``results`` may have the "output" and, under ``grad``, any gradients.

    With ``crops``, ``grad`` must be zero outside them.
    """
    if not crops and (aside := device_of(call.input).set_aside()):
        call, grad = converted(call, Tensor.cpu), None if grad is None else grad.cpu()
        results = {name: result.cpu() for name, result in results.items()}
        with aside:
            return compare(call, results, grad, rounding)
    crops, distance = crops or whole(call), kink_distance(call, rounding)
    grads = [None if grad is None else grad[crop.places.get("output", ...)] for crop in crops]
    expected = [expected_results(crop.call, part) for crop, part in zip(crops, grads)]
    kinks = [] if grad is None else [call.operator.kinks(crop.call, distance) for crop in crops]
    uncancelled: list[Gradients] = []
    differences = []
    for name, actual in results.items():
        if actual.numel() == 0:
            continue
        places = [crop.places.get(name, ...) for crop in crops]
        parts = [values[name] for values in expected]
        near = [one[name] for one in kinks if name in one]
        if places == [...]:
            (total,) = parts
        elif name == "output":
            actual = torch.cat([actual[place].cpu().flatten() for place in places])
            total = torch.cat([part.flatten() for part in parts])
        else:
            total = _summed(actual, places, parts, working_dtype(actual.dtype))
        ignore = _summed(actual, places, near, torch.bool) if near else None
        # Under autocast, a result may be rounded to a coarser dtype than the input's.
        allowed = max(tolerance(call, rounding, t.dtype) for t in (call.input, actual))
        error = relative_error(actual, total, ignore)
        if allowed < error < math.inf:
            # Rounding follows the terms of a sum. On a flat image, say, the sum is far smaller.
            scrambled = (_scrambled(crop.call) for crop in crops)
            uncancelled = uncancelled or list(map(expected_results, scrambled, grads))
            scale = max(_largest(values[name].nan_to_num(0, 0, 0)) for values in uncancelled)
            lenient = relative_error(actual, total, ignore, scale)
            error = lenient if lenient <= allowed else error
        differences.append(Difference(name if name == "output" else f"grad_{name}", error, allowed))
    return differences


def measure(backend: Backend[Any], call: Call, backward: bool = True) -> list[Difference]:
    """Runs a back end directly, and holds it to the rule and the rounding that it declares."""
    grad = random_grad(call) if backward else None
    with torch.no_grad(), autocast_off():
        output, kept = backend.forward_keeping(call)
        results = {"output": output}
        if grad is not None:
            results |= run_backward(backend, call, grad, differentiable(call), kept)
        return compare(backend.declared(call), results, grad, backend.rounding(call))


def crop_grad(call: Call, crops: Sequence[Crop]) -> Tensor:
    """Seeded, zero outside the crops, and more often positive, so that sums do not cancel."""
    draw, grad = Draw(0, "cpu"), call.input.new_zeros(call.output_shape)
    for crop in crops:
        values = draw(crop.call.output_shape, torch.float32, 0.75) + 0.25
        grad[crop.places.get("output", ...)].copy_(values.to(grad.dtype))
    return grad


def mismatch(culprit: str, call: Call, differences: Iterable[Difference]) -> str | None:
    wrong = "".join(f"\n  {difference}" for difference in differences if not difference.ok)
    if not wrong:
        return None
    options = zip(call.operator.options, call.operator.options_of(call))
    settings = ", ".join(f"{name} {value}" for name, value in options)
    return f"{culprit} gives wrong results for {base.describe(call)}, {settings}:{wrong}"


def _summed(like: Tensor, places: list[Any], parts: list[Tensor], dtype: torch.dtype) -> Tensor:
    total = torch.zeros(like.shape, dtype=dtype, device="cpu")
    for place, part in zip(places, parts):
        total[place] += part
    return total


def _scrambled(call: Call) -> Call:
    """The same call with a random sign on each value of its first tensor."""
    signs = (Draw(2, "cpu")(call.input.shape, torch.float32) > 0) * 2 - 1
    input, *others = call.tensors
    return call.with_tensors([input.cpu() * signs, *others])


def _largest(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, math.inf)) if values.numel() else 0.0
