"""How far a result is from the reference, and how far it may be."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from deform_compat.core import reference
from deform_compat.core.backend import Backend
from deform_compat.core.calls import Call, CallT, ConvCall, Tensors, tensor_names
from deform_compat.core.samples import random_grad
from deform_compat.core.torch_state import autocast_off

_ROUNDING = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_COORDINATE_ROUNDING = 4e-7  # float32, per pixel of the image's longer side
_REDUCED_PRODUCT = 3e-3  # TF32 and HF32 keep 10 or 11 bits


class Difference(NamedTuple):
    name: str  # "output", "grad_input", ...
    error: float
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        return f"{self.name} is off by {self.error:.2g} (tolerance {self.tolerance:.2g})"


def tolerance(call: Call, reduced_precision: bool = False) -> float:
    dtype = call.input.dtype
    if dtype == torch.float64:
        return _ROUNDING[dtype]
    allowed = _ROUNDING[dtype] + _COORDINATE_ROUNDING * max(call.image_size)
    return allowed + _REDUCED_PRODUCT if reduced_precision else allowed


def relative_error(actual: Tensor, expected: Tensor, ignore: Tensor | None = None) -> float:
    """The largest error over the largest expected value. NaN and infinity must match in place."""
    if actual.shape != expected.shape:
        return math.inf
    smallest = torch.finfo(actual.dtype).tiny  # below it, rounding is absolute
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    if ignore is not None:
        actual = torch.where(ignore, expected, actual)
    finite = expected.isfinite()
    if not torch.equal(finite, actual.isfinite()):
        return math.inf
    if not finite.any():
        return 0.0
    scale = max(float(expected[finite].abs().max()), smallest)
    return float((actual - expected)[finite].abs().max()) / scale


def near_kinks(call: CallT) -> Tensor:
    """Offsets whose gradient rounding decides: the coordinate is almost, but not, an integer."""
    digits = 1e-15 if call.input.dtype == torch.float64 else _COORDINATE_ROUNDING
    positions = torch.stack(
        [torch.stack(pair, dim=2) for pair in reference.tap_positions(reference.in_float64(call))],
        dim=2,
    ).detach()  # [N, groups, taps, 2, Ho, Wo]
    distance = (positions - positions.round()).abs()
    close = (distance > 0) & (distance < digits * (max(call.image_size) + max(call.window.kernel)))
    # Both axes, since at the edge of the image one axis decides the other's gradient too.
    close = close.any(dim=3, keepdim=True).expand_as(close).flatten(1, 3)
    return close if isinstance(call, ConvCall) else close.permute(0, 2, 3, 1)


def compare(
    call: CallT, output: Tensor, grad: Tensor, gradients: Tensors, reduced_precision: bool = False
) -> list[Difference]:
    """Compares the output, and each gradient that is not None, under the call's edge rule."""
    allowed = tolerance(call, reduced_precision)
    expected_output, expected_gradients = reference.output_and_gradients(call, grad)
    differences = [Difference("output", relative_error(output, expected_output), allowed)]
    for name, actual, expected in zip(tensor_names(call), gradients, expected_gradients):
        if actual is not None and expected is not None:
            error = relative_error(actual, expected, near_kinks(call) if name == "offset" else None)
            differences.append(Difference(f"grad_{name}", error, allowed))
    return differences


def measure(backend: Backend[CallT], call: CallT, backward: bool = True) -> list[Difference]:
    """Runs a back end directly and compares it with the reference, under the rule it declares."""
    grad = random_grad(call)
    with torch.no_grad(), autocast_off():
        output, kept = backend.forward_keeping(call)
        wanted = [tensor is not None for tensor in call.tensors]
        gradients = backend.backward(call, grad, wanted, kept) if backward else ()
    declared = call._replace(zero_edge=backend.zero_edge(call))
    return compare(declared, output, grad, gradients, backend.reduced_precision(call))
