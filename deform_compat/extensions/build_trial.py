"""Tries one entry point of a real build against ours.

A build for another GPU may launch no kernel and raise nothing, so that its results are zeros or
whatever the memory held. The trial has the shapes and options of the call at hand, which the build
must accept anyway. Its numbers are random, since the call's own may be zeros, or whole pixels where
two right kernels may take different slopes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from deform_compat.core import torch_state
from deform_compat.core.device import device_of
from deform_compat.core.private import autocast_off
from deform_compat.dispatch.execute import off_the_record
from deform_compat.operators.draw import Draw
from deform_compat.process.import_hook import one_line

_GROSS_ERROR = 0.1  # in root mean square; far above what TF32 or a few other slopes can cause
_NO_KERNEL = "no kernel image is available"


@torch_state.hidden_from_dynamo
def can_run(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    tensors = [one for one in (*arguments, *keywords.values()) if isinstance(one, Tensor)]
    is_ordinary = bool(tensors) and torch_state.is_ordinary_eager(tensors)
    return is_ordinary and not any(device_of(tensor).is_capturing() for tensor in tensors)


@torch_state.hidden_from_dynamo
def fault_of(
    name: str, real: Any, ours: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> str | None:
    """Empty if the build may keep its calls, and None if this call could not tell."""
    if not _can_be_compared(name) or not hasattr(ours, "parameters_of"):
        return ""
    has_run = False
    try:
        with torch.no_grad(), autocast_off():
            names = ours.parameters_of(len(arguments), list(keywords))
            given = _random_like(names, [*arguments, *keywords.values()])
            theirs = _results(real, names, given, list(keywords))
            has_run = True
            with off_the_record():
                expected = _results(ours, names, given, list(keywords))
            return _difference(theirs, expected)
    except Exception as error:  # the call itself then meets it, if it is the build's
        # CUDA reports a launch that the build did not check at the next one.
        return one_line(error) if has_run and _NO_KERNEL in str(error) else None


def _can_be_compared(name: str) -> bool:
    """At a map's edge, upstream's pooling has another offset gradient than ours."""
    return ("deform" in name or "dcn" in name) and not ("pool" in name and "backward" in name)


def _is_result(name: str) -> bool:
    return name == "output" or (name.startswith("grad_") and name != "grad_output")


def _random_like(names: Sequence[str], values: Sequence[Any]) -> list[Any]:
    """In float32, since a right kernel may round a half type's coordinates by whole pixels."""

    def random_like(seed: int, name: str, value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.is_floating_point() or _is_result(name):
            return value
        if name == "rois":
            return value.float()
        drawn = Draw(seed, value.device)(tuple(value.shape), torch.float32)
        return drawn.abs_() if "loc" in name else drawn  # locations run from 0 to 1

    return [random_like(seed, *pair) for seed, pair in enumerate(zip(names, values))]


def _results(
    function: Callable[..., Any], names: Sequence[str], values: Sequence[Any], keywords: list[str]
) -> dict[str, Tensor]:
    """What it writes into its buffers, and what it returns."""
    results = {
        name: torch.zeros(value.shape, dtype=torch.float32, device=value.device)
        for name, value in zip(names, values)
        if _is_result(name) and isinstance(value, Tensor)
    }
    values = [results.get(name, value) for name, value in zip(names, values)]
    positional = len(values) - len(keywords)
    returned = function(*values[:positional], **dict(zip(keywords, values[positional:])))
    for place, one in enumerate(returned if isinstance(returned, (list, tuple)) else [returned]):
        if isinstance(one, Tensor):
            results[f"result {place}" if place else "result"] = one
    return results


def _difference(theirs: dict[str, Tensor], expected: dict[str, Tensor]) -> str | None:
    verdict = None
    for name, right in expected.items():
        if name not in theirs or theirs[name].numel() != right.numel():
            return ""  # it has another contract, so its calls are not ours to take
        if not (size := float(right.norm())):
            continue
        found = theirs[name].reshape(right.shape).to(right)
        error = float((found - right).norm()) / size
        if not error <= _GROSS_ERROR:
            return f"its {name} is {f'off by {error:.2g}' if found.any() else 'all zeros'}"
        verdict = ""
    return verdict
