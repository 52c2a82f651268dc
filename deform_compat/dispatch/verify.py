"""``verify=True``: compares the first call of each new shape with the float64 reference."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from deform_compat.core.backend import Backend
from deform_compat.core.calls import Call, Tensors, describe, tensor_names
from deform_compat.core.comparison import Difference
from deform_compat.core.torch_state import (
    autocast_off,
    is_capturing_stream,
    is_plain_eager,
    is_recording,
    transforms_suspended,
    untransformed,
)
from deform_compat.dispatch import record
from deform_compat.dispatch.excerpts import choose_excerpts, compare_excerpts, excerpt_grad
from deform_compat.dispatch.kernels import is_empty, run_backward, run_forward
from deform_compat.native.float16 import INACCURACY, compare_with_stock, is_stock_float16


def verify(
    backend: Backend[Any], call: Call, output: Tensor | None, wanted: Sequence[bool] = ()
) -> None:
    """Checks ``output`` if there is one, and the gradients that are ``wanted``.

    A shape stays new until it passes, so a call that cannot be checked leaves it to the next.
    """
    key = _key(backend, call, output is not None, wanted)
    if key in record.verified or is_empty(call) or is_capturing_stream():
        return
    with transforms_suspended(), torch.no_grad(), autocast_off():
        if is_recording():
            return
        call = call.with_tensors([None if t is None else untransformed(t) for t in call.tensors])
        if not is_plain_eager(call.tensors):
            return
        if not all(tensor is None or _is_finite(tensor) for tensor in call.tensors):
            return  # back ends may differ in how far a NaN spreads
        output = None if output is None else untransformed(output)
        differences = _measure(backend, call, output, wanted)
    if problem := mismatch(f"the {backend.name} back end", call, differences):
        raise AssertionError(f"verify=True: {problem}")
    record.verified.add(key)


def mismatch(culprit: str, call: Call, differences: Iterable[Difference]) -> str | None:
    wrong = "".join(f"\n  {difference}" for difference in differences if not difference.ok)
    if not wrong:
        return None
    return f"{culprit} gives wrong results for {describe(call)}, {call.window}:{wrong}"


def _key(backend: Backend[Any], call: Call, forward: bool, wanted: Sequence[bool]) -> Any:
    tensors = [None if t is None else (t.shape, t.dtype) for t in call.tensors]
    options = call[len(tensor_names(call)) :]
    return str((backend.name, call.input.device, tensors, options, forward, tuple(wanted)))


def _is_finite(tensor: Tensor) -> bool:
    return tensor.numel() == 0 or all(math.isfinite(end) for end in (tensor.min(), tensor.max()))


def _measure(
    backend: Backend[Any], call: Any, output: Tensor | None, wanted: Sequence[bool]
) -> list[Difference]:
    excerpts = choose_excerpts(call._replace(zero_edge=backend.zero_edge(call)))
    grad = None
    gradients: Tensors = ()
    if any(wanted):
        grad = excerpt_grad(call, excerpts)
        keeps = output is not None and type(backend).forward_keeping is not Backend.forward_keeping
        kept = run_forward(backend, call, keep=True)[1] if keeps else None
        gradients = run_backward(backend, call, grad, wanted, kept)
    if not is_stock_float16(backend, call):
        reduced = backend.reduced_precision(call)
        return compare_excerpts(call, excerpts, (output, *gradients), grad, reduced)
    if INACCURACY not in record.verified:
        record.verified.add(INACCURACY)
        warnings.warn(f"deform_compat: {INACCURACY}", RuntimeWarning, stacklevel=2)
    return compare_with_stock(call, output, grad, gradients)
