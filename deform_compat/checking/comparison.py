"""The pass rule: how far a result is from what is expected, and how far it may be."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deform_compat.checking.reference import expected_results
from deform_compat.checking.tolerances import kink_distance, tolerance
from deform_compat.core.dtypes import working_dtype
from deform_compat.core.private import autocast_off
from deform_compat.operators.backend import Backend, Rounding
from deform_compat.operators.base import Call, Excerpt, Tensors, describe, differentiable, whole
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
    results: Tensors,
    grad: Tensor | None,
    rounding: Rounding,
    excerpts: Sequence[Excerpt] = (),
) -> list[Difference]:
    """``results`` are the output and, under ``grad``, the gradients. Any of them may be None.

    With ``excerpts``, ``grad`` must be zero outside them.
    """
    operator, excerpts = call.operator, excerpts or whole(call)
    grads = [None if grad is None else grad[excerpt.places[0]] for excerpt in excerpts]
    expected = [expected_results(excerpt.call, part) for excerpt, part in zip(excerpts, grads)]
    distance = kink_distance(call, rounding)
    kinks = [] if grad is None else [operator.kinks(e.call, distance) for e in excerpts]
    uncancelled: list[Tensors] = []
    differences = []
    for index, (name, actual) in enumerate(zip(("", *operator.names), results)):
        if actual is None or actual.numel() == 0 or expected[0][index] is None:
            continue
        places = [excerpt.places[index] for excerpt in excerpts]
        parts: list[Any] = [values[index] for values in expected]
        ignore = None
        if places == [...]:
            total = parts[0]
        elif index == 0:
            actual = torch.cat([actual[place].cpu().flatten() for place in places])
            total = torch.cat([part.flatten() for part in parts])
        else:
            total = _summed(actual, places, parts, working_dtype(actual.dtype))
        if kinks and name in kinks[0]:
            ignore = _summed(actual, places, [near[name] for near in kinks], torch.bool)
        # Under autocast, a result may be rounded to a coarser dtype than the input's.
        allowed = max(tolerance(call, rounding, t.dtype) for t in (call[0], actual))
        error = relative_error(actual, total, ignore)
        if allowed < error < math.inf:
            # Rounding follows the terms of a sum. On a flat image, say, the sum is far smaller.
            scrambled = (_scrambled(excerpt.call) for excerpt in excerpts)
            uncancelled = uncancelled or list(map(expected_results, scrambled, grads))
            terms: list[Any] = [values[index] for values in uncancelled]
            scale = max(_largest(part.nan_to_num(0, 0, 0)) for part in terms)
            lenient = relative_error(actual, total, ignore, scale)
            error = lenient if lenient <= allowed else error
        differences.append(Difference(f"grad_{name}" if index else "output", error, allowed))
    return differences


def judge(
    backend: Backend[Any],
    call: Call,
    results: Tensors,
    grad: Tensor | None,
    excerpts: Sequence[Excerpt] = (),
) -> list[Difference]:
    """Holds a back end to the reference, under the rule and the rounding that it declares."""
    return compare(backend.declared(call), results, grad, backend.rounding(call), excerpts)


def measure(backend: Backend[Any], call: Call, backward: bool = True) -> list[Difference]:
    """Runs a back end directly, and judges it."""
    grad = random_grad(call) if backward else None
    with torch.no_grad(), autocast_off():
        output, kept = backend.forward_keeping(call)
        wanted = differentiable(call)
        gradients = () if grad is None else backend.backward_with(kept, call, grad, wanted)
        return judge(backend, call, (output, *gradients), grad)


def excerpt_grad(call: Call, excerpts: Sequence[Excerpt]) -> Tensor:
    """Seeded, zero outside the excerpts, and more often positive, so that sums do not cancel."""
    draw = Draw(0, "cpu")
    grad: Tensor = call[0].new_zeros(call.output_shape)
    for excerpt in excerpts:
        values = draw(excerpt.call.output_shape, torch.float32, 0.75) + 0.25
        grad[excerpt.places[0]].copy_(values.to(grad.dtype))
    return grad


def mismatch(culprit: str, call: Call, differences: Iterable[Difference]) -> str | None:
    wrong = "".join(f"\n  {difference}" for difference in differences if not difference.ok)
    if not wrong:
        return None
    options = zip(call.operator.options, call.operator.options_of(call))
    settings = ", ".join(f"{name} {value}" for name, value in options)
    return f"{culprit} gives wrong results for {describe(call)}, {settings}:{wrong}"


def _summed(like: Tensor, places: list[Any], parts: list[Tensor], dtype: torch.dtype) -> Tensor:
    total = torch.zeros(like.shape, dtype=dtype, device="cpu")
    for place, part in zip(places, parts):
        total[place] += part
    return total


def _scrambled(call: Call) -> Call:
    """The same call with a random sign on each value of its first tensor."""
    signs = (Draw(2, "cpu")(call[0].shape, torch.float32) > 0) * 2 - 1
    return call.with_tensors([call[0].cpu() * signs, *call.tensors[1:]])


def _largest(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, math.inf)) if values.numel() else 0.0
