"""``verify=True``: compares the first call of each new shape with the float64 reference."""

from __future__ import annotations

import logging
import math
from typing import Any, NoReturn

import torch
from torch import Tensor

from deform_compat.checking.comparison import Difference, compare, crop_grad, mismatch
from deform_compat.core import torch_state
from deform_compat.core.device import device_of
from deform_compat.core.private import autocast_off
from deform_compat.operators.backend import Backend, Kept, run_backward, run_forward
from deform_compat.operators.base import Call, Wanted, converted
from deform_compat.settings import state


def verify(backend: Backend[Any], call: Call, output: Tensor | None, wanted: Wanted = ()) -> None:
    """Checks ``output`` if there is one, and the gradients that are ``wanted``.

    A shape stays new until it passes, so a call that cannot be checked leaves it to the next.
    """
    outline = converted(call, lambda tensor: (tensor.shape, tensor.dtype))
    key = str((backend.name, call.input.device, outline, output is None, tuple(wanted)))
    if key in state.dealt_with:
        return
    if problem := problem_with(backend, call, output, wanted):
        fail(problem)
    if problem is not None:
        state.dealt_with.add(key)


def fail(problem: str) -> NoReturn:
    state.mismatches.append(message := f"verify=True: {problem}")
    logging.getLogger("deform_compat").error(message)  # many a project swallows every error
    raise AssertionError(message)


def can_be_checked(call: Call) -> bool:
    if 0 in call.output_shape or device_of(call.input).is_capturing():
        return False
    if not torch_state.is_ordinary_eager(call.tensors):
        return False
    # Back ends may differ in how far a NaN spreads.
    return all(tensor is None or _is_finite(tensor.detach()) for tensor in call.tensors)


def problem_with(backend: Backend[Any], call: Call, output: Any, wanted: Wanted) -> str | None:
    """Empty if the results are right, and None if they cannot be checked."""
    with torch_state.transforms_suspended(), torch.no_grad(), autocast_off():
        if not torch_state.is_ordinary_eager(()):
            return None
        call = converted(call, torch_state.untransformed)
        if not can_be_checked(call):
            return None
        output = None if output is None else torch_state.untransformed(output)
        differences = _measure(backend, call, output, wanted)
    return mismatch(f"the {backend.name} back end", call, differences) or ""


def _is_finite(tensor: Tensor) -> bool:
    return tensor.numel() == 0 or all(math.isfinite(end) for end in (tensor.min(), tensor.max()))


def _measure(backend: Backend[Any], call: Call, output: Any, wanted: Wanted) -> list[Difference]:
    declared, results = backend.declared(call), {} if output is None else {"output": output}
    crops, grad = call.operator.crops(declared), None
    kept: Kept = ()
    if wanted:
        if results and type(backend).forward_keeping is not Backend.forward_keeping:
            _, kept = run_forward(backend, call, keep=True)
        grad = crop_grad(call, crops)
        results |= run_backward(backend, call, grad, wanted, kept)
    return compare(declared, results, grad, backend.rounding(call), crops)
