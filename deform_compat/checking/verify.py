"""``verify=True``: compares the first call of each new shape with the float64 reference."""

from __future__ import annotations

import logging
import math
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from deform_compat.checking.comparison import Difference, compare, crop_grad, mismatch
from deform_compat.core import differentiation, tensor_kinds
from deform_compat.core.device import device_of
from deform_compat.core.private import autocast_off
from deform_compat.operators.backend import AnyBackend, Backend, Kept, run_backward, run_forward
from deform_compat.operators.base import Call, Wanted
from deform_compat.operators.calls import by_name, converted, kind_of
from deform_compat.settings import state


class Outcome(NamedTuple):
    was_checked: bool
    problem: str | None  # What is wrong, if anything was found to be.


_NOT_CHECKED = Outcome(was_checked=False, problem=None)


def verify(backend: AnyBackend, call: Call, output: Tensor | None, wanted: Wanted = ()) -> None:
    """Checks ``output`` if there is one, and the gradients that are ``wanted``.

    A shape stays new until it passes, so a call that cannot be checked leaves it to the next.
    """
    key = (backend.name, kind_of(call), output is None, tuple(wanted))
    if key in state.dealt_with:
        return
    outcome = check(backend, call, output, wanted)
    if outcome.problem is not None:
        fail(outcome.problem)
    if outcome.was_checked:
        state.dealt_with.add(key)


def fail(problem: str) -> NoReturn:
    """Raises, and also records and logs the problem, since many a project swallows every error."""
    message = f"verify=True: {problem}"
    state.mismatches.append(message)
    logging.getLogger("deform_compat").error(message)
    raise AssertionError(message)


def can_be_checked(call: Call) -> bool:
    if 0 in call.output_shape or device_of(call.input).is_capturing_launches():
        return False
    if not tensor_kinds.is_ordinary_eager(call.tensors):
        return False
    # Back ends may differ in how far a NaN spreads.
    return all(_is_finite(tensor.detach()) for tensor in by_name(call).values())


def check(backend: AnyBackend, call: Call, output: Tensor | None, wanted: Wanted) -> Outcome:
    """Compares as ``verify`` does, but neither raises nor remembers."""
    with differentiation.transforms_suspended(), torch.no_grad(), autocast_off():
        if not tensor_kinds.is_ordinary_eager(()):
            return _NOT_CHECKED  # A tracer or a mode would record the steps that follow.
        call = converted(call, differentiation.untransformed)
        if not can_be_checked(call):
            return _NOT_CHECKED
        if output is not None:
            output = differentiation.untransformed(output)
        differences = _differences(backend, call, output, wanted)
    problem = mismatch(f"the {backend.name} back end", call, differences)
    return Outcome(was_checked=True, problem=problem)


def _is_finite(tensor: Tensor) -> bool:
    """Unlike ``isfinite``, it allocates no mask. A NaN anywhere makes both extremes NaN."""
    if tensor.numel() == 0:
        return True
    return math.isfinite(tensor.min()) and math.isfinite(tensor.max())


def _differences(
    backend: AnyBackend, call: Call, output: Tensor | None, wanted: Wanted
) -> list[Difference]:
    declared = backend.with_own_edge_rule(call)
    crops = call.operator.crops(declared)
    results = {} if output is None else {"output": output}
    grad = None
    if wanted:
        kept: Kept = ()
        # The backward that follows a forward gets its by-products, so it is checked with them.
        if output is not None and _keeps_by_products(backend):
            _, kept = run_forward(backend, call, keep=True)
        grad = crop_grad(call, crops)
        results.update(run_backward(backend, call, grad, wanted, kept))
    return compare(declared, results, grad, backend.rounding(call), crops)


def _keeps_by_products(backend: AnyBackend) -> bool:
    return type(backend).forward_keeping is not Backend.forward_keeping
