"""How far apart the results of two runs of a model are."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

_GRADIENTS_LEEWAY = 10  # times that of the outputs
_NEGLIGIBLE = 1e-3  # of the largest gradient; less may be all rounding, as a bias's before a norm
_ROUNDINGS = 8  # so many of a coarse dtype's, which may be more


class Results(NamedTuple):
    outputs: dict[str, Any]  # tensors on the CPU, and constants
    gradients: dict[str, Tensor]


def first_difference(
    actual: Results, expected: Results, allowed: float, rounding: float, with_gradients: bool
) -> str | None:
    largest = max(map(_size, expected.gradients.values()), default=0)
    floor = max(_NEGLIGIBLE, _ROUNDINGS * rounding) * largest
    leeway = allowed * _GRADIENTS_LEEWAY if with_gradients else None
    in_outputs = _first_of(actual.outputs, expected.outputs, allowed, 0)
    return in_outputs or _first_of(actual.gradients, expected.gradients, leeway, floor)


def _first_of(
    actual: dict[str, Any], expected: dict[str, Any], allowed: float | None, least_scale: float
) -> str | None:
    for name in {**actual, **expected}:
        if name not in actual or name not in expected:
            return f"the {name} is missing in one of the runs"
        ours, theirs = actual[name], expected[name]
        if not isinstance(ours, Tensor) or not isinstance(theirs, Tensor):
            if isinstance(ours, Tensor) or isinstance(theirs, Tensor) or ours != theirs:
                return f"the {name} is {ours!r:.80}, expected {theirs!r:.80}"
        elif (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return f"the {name} is {_described(ours)}, expected {_described(theirs)}"
        elif not (ours.is_floating_point() or ours.is_complex()):
            if wrong := int((ours != theirs).sum()):
                return f"the {name} differs in {wrong} of its {ours.numel()} places"
        elif allowed is not None:
            error = relative_difference(ours, theirs, least_scale)
            if not error <= allowed:
                return f"the {name} is off by {error:.2g} (tolerance {allowed:.2g})"
    return None


def relative_difference(ours: Tensor, theirs: Tensor, least_scale: float = 0.0) -> float:
    """In root mean square. NaN and infinity must match in place."""
    ours, theirs = _wide(ours), _wide(theirs)
    error = torch.where((ours == theirs) | (ours.isnan() & theirs.isnan()), 0, ours - theirs)
    return _root_mean_square(error) / max(_size(theirs), least_scale, 1e-300)


def _size(values: Tensor) -> float:
    return _root_mean_square(_wide(values).nan_to_num(0, 0, 0))


def _wide(values: Tensor) -> Tensor:
    return (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values).double()


def _root_mean_square(values: Tensor) -> float:
    return float(values.square().mean().sqrt()) if values.numel() else 0.0


def _described(tensor: Tensor) -> str:
    return f"{tensor.dtype} in shape {tuple(tensor.shape)}"
