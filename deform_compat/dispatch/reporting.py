"""Enters calls in the report. The trial calls that we make ourselves do not come here."""

from __future__ import annotations

import math
from collections.abc import Iterator

from torch import Tensor

from deform_compat.core.dtypes import dtype_name
from deform_compat.dispatch.graphs import RECORDER
from deform_compat.dispatch.routing import Route, candidates, choose
from deform_compat.operators.backend import AnyBackend, Kept, run_backward
from deform_compat.operators.base import Call, Gradients, Wanted
from deform_compat.operators.calls import joined_by_x, layer_of
from deform_compat.report import clocks, ledger, process
from deform_compat.settings import state


def start(call: Call, backend: str, route: Route | None, backward: bool) -> clocks.Stop | None:
    """Counts the call and starts its clock, if the report is on.

    Call the result, if there is one, when the back end returns.
    """
    if not state.reporting:
        return None
    shapes = (tuple(call.input.shape), tuple(call.output_shape))
    size = math.prod(call.output_shape)
    with ledger.lock:
        if not ledger.layers:
            process.note_first_call(clocks.settle)
        layer = _entry_of(call, backend)
        tallies = layer.tallies(shapes)
        tally = tallies.backward if backward else tallies.forward
        tally.count(size)
    if layer.notes is None and route is not None:
        layer.notes = list(_notes(call, route))
    return clocks.start(tally, size, call.input)


def run_reported_backward(
    backend: AnyBackend,
    call: Call,
    grad: Tensor,
    wanted: Wanted,
    kept: Kept,
    route: Route | None = None,
) -> Gradients:
    stop_clock = None
    if backend is not RECORDER:  # Its call comes back here once it has been routed.
        stop_clock = start(call, backend.name, route, backward=True)
    found = run_backward(backend, call, grad, wanted, kept)
    if stop_clock is not None:
        stop_clock()
    return found


def _entry_of(call: Call, backend: str) -> ledger.Entry:
    operator = call.operator
    dtype = call.input.dtype
    device = call.input.device

    def make(exact: bool) -> ledger.Entry:
        """Once the ledger is full, layers of one broad kind share an entry that is not exact."""
        detail = joined_by_x(operator.kernel_size(call)) if exact else "(others)"
        name = f"{operator.short_name} {detail}".strip()
        return ledger.Entry(name, dtype_name(dtype), backend, str(device))

    broad_kind = (operator, dtype, backend, device)
    return ledger.layer_for((*broad_kind, layer_of(call)), broad_kind, make)


def _notes(call: Call, route: Route) -> Iterator[str]:
    """Why the call took this route, and what ``fast`` would change."""
    subject = f"{call.operator.short_name} in {dtype_name(call.input.dtype)}"
    for name, why in route.declined.items():
        yield f"{name} declined {subject}: {'; '.join(why)}"
    if call.fast or state.settings.backend or route.backend == "portable":
        return
    if call.input.is_cpu:
        other = choose(call._replace(fast=True), forced=None).backend
        if other != route.backend:
            yield f"`fast` is off. It would move {subject} from {route.backend} to {other}."
        return
    # Only autotuning can tell, and to ask a back end whether it accepts may run a trial call.
    line = candidates(call.operator, call.input.device.type, fast=True)
    rivals = [name for name in line if name != route.backend and name not in route.declined]
    if rivals:
        yield (
            f"`fast` is off. It would time {route.backend} against {' and '.join(rivals)} "
            f"for {subject}, and take the quickest."
        )
