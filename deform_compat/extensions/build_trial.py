"""Tries one entry point of a real build against ours.

A build for another GPU may launch no kernel and raise nothing, so that its results are zeros or
whatever the memory held. The trial has the shapes and options of the call at hand, which the build
must accept anyway. Its numbers are random, since the call's own may be zeros, or whole pixels where
two right kernels may take different slopes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deform_compat.core import tensor_kinds, torch_state
from deform_compat.core.device import device_of
from deform_compat.core.private import autocast_off
from deform_compat.dispatch.execute import off_the_record
from deform_compat.extensions.entry_points.exposing import exposed_by, usual_spelling
from deform_compat.extensions.entry_points.facts import FACTS, Facts
from deform_compat.operators.draw import Draw
from deform_compat.process.failures import one_line

# Relative, in root mean square. It is far above what TF32 or a few other slopes can cause.
_GROSS_ERROR = 0.1


class Verdict(NamedTuple):
    is_final: bool  # If not, this call could not tell, and another may be tried.
    fault: str | None  # What is wrong with the build's results, if anything.


_PASSED = Verdict(is_final=True, fault=None)
_UNDECIDED = Verdict(is_final=False, fault=None)


class _Call(NamedTuple):
    values: dict[str, object]  # By parameter, in the order in which the caller gave them.
    keywords: list[str]  # The last values are passed by these keywords.


@torch_state.hidden_from_dynamo
def can_run(arguments: Sequence[object], keywords: Mapping[str, object]) -> bool:
    """Whether the call has ordinary tensors, and no graph would record a trial."""
    tensors = [value for value in (*arguments, *keywords.values()) if isinstance(value, Tensor)]
    if not tensors or not tensor_kinds.is_ordinary_eager(tensors):
        return False
    return not any(device_of(tensor).is_capturing_launches() for tensor in tensors)


@torch_state.hidden_from_dynamo
def judge(
    real: Callable[..., object],
    ours: Callable[..., object] | None,
    arguments: Sequence[object],
    keywords: Mapping[str, object],
) -> Verdict:
    """It raises nothing. If the build raises, the call at hand will meet that error itself."""
    exposed = exposed_by(ours)
    if ours is None or exposed is None or not exposed.facts.is_compared:
        return _PASSED
    has_run = False
    try:
        with torch.no_grad(), autocast_off():
            chosen, parameters = exposed.match(len(arguments), list(keywords))
            facts = FACTS[chosen]
            given = dict(zip(parameters, (*arguments, *keywords.values())))
            call = _Call(_randomised(given, facts), list(keywords))
            theirs = _results(real, call, facts)
            has_run = True
            with off_the_record():
                expected = _results(ours, call, facts)
            return _compare(theirs, expected)
    except Exception as error:
        # If the build did not check its launch, CUDA reports the failure at our next one.
        if has_run and _says_no_kernel(error):
            return Verdict(is_final=True, fault=one_line(error))
        return _UNDECIDED


def _says_no_kernel(error: Exception) -> bool:
    """CUDA's error for a build that was made for another GPU is known only by its text."""
    return "no kernel image is available" in str(error)


def _randomised(given: dict[str, object], facts: Facts) -> dict[str, object]:
    """Floats become float32, since a right kernel may round a half type's coordinates by pixels."""
    values = dict(given)
    for seed, (parameter, value) in enumerate(given.items()):
        if not isinstance(value, Tensor) or not value.is_floating_point():
            continue
        if parameter in facts.boxes:
            values[parameter] = value.float()
        elif parameter not in facts.results:
            drawn = Draw(seed, value.device)(tuple(value.shape), torch.float32)  # From -1 to 1.
            values[parameter] = drawn.abs_() if parameter in facts.locations else drawn
    return values


def _results(function: Callable[..., object], call: _Call, facts: Facts) -> dict[str, Tensor]:
    """What the function writes into new buffers of zeros, and what it returns."""
    results = {}
    values = []
    for parameter, value in call.values.items():
        if parameter in facts.results and isinstance(value, Tensor):
            value = torch.zeros(value.shape, dtype=torch.float32, device=value.device)
            results[usual_spelling(parameter)] = value
        values.append(value)

    positional = len(values) - len(call.keywords)
    returned = function(*values[:positional], **dict(zip(call.keywords, values[positional:])))
    items = returned if isinstance(returned, (list, tuple)) else [returned]
    for place, item in enumerate(items):
        if isinstance(item, Tensor):
            name = "result" if place == 0 else f"result {place}"
            results[name] = item
    return results


def _compare(theirs: dict[str, Tensor], expected: dict[str, Tensor]) -> Verdict:
    verdict = _UNDECIDED
    for name, right in expected.items():
        if name not in theirs or theirs[name].numel() != right.numel():
            return _PASSED  # The build has another contract, so its calls are not ours to take.
        size = float(right.norm())
        if size == 0:
            continue  # A build that did nothing would agree.
        found = theirs[name].reshape(right.shape).to(right)
        error = float((found - right).norm()) / size
        if not error <= _GROSS_ERROR:  # It is written this way round so that a NaN fails.
            how = f"off by {error:.2g}" if found.any() else "all zeros"
            return Verdict(is_final=True, fault=f"its {name} is {how}")
        verdict = _PASSED
    return verdict
