"""Enters calls in the report. Probes, autotuning and ``verify`` do not come here."""

from __future__ import annotations

import math
from collections.abc import Iterator

from deform_compat.core.dtypes import dtype_name
from deform_compat.dispatch.routing import Route, candidates, choose
from deform_compat.operators.base import Call, layer_of
from deform_compat.report import clocks, ledger, process
from deform_compat.settings import state


def start(call: Call, backend: str, route: Route | None, backward: bool) -> clocks.Stop | None:
    """Counts the call and starts its clock. Call the result, if any, when the back end returns."""
    shapes = tuple(call.input.shape), tuple(call.output_shape)
    size = math.prod(call.output_shape)
    with ledger.lock:
        if not ledger.layers:
            process.note_first_call(clocks.settle)
        layer = _entry_of(call, backend)
        tally = layer.tallies(shapes)[backward]
        tally.count(size)
    if layer.notes is None and route is not None:
        layer.notes = list(_notes(call, route))
    return clocks.start(tally, size, call.input)


def _entry_of(call: Call, backend: str) -> ledger.Entry:
    operator, data = call.operator, call.input
    kernel = call.window.kernel if hasattr(call, "window") else ()
    broad_kind = (operator, data.dtype, backend, data.device)

    def make(exact: bool) -> ledger.Entry:
        name = f"{operator.short_name} {'x'.join(map(str, kernel)) if exact else '(others)'}"
        return ledger.Entry(name.strip(), dtype_name(data.dtype), backend, str(data.device))

    return ledger.layer_for((*broad_kind, layer_of(call)), broad_kind, make)


def _notes(call: Call, route: Route) -> Iterator[str]:
    subject = f"{call.operator.short_name} in {dtype_name(call.input.dtype)}"
    for name, why in route.declined.items():
        yield f"{name} declined {subject}: {'; '.join(why)}"
    if call.fast or state.settings.backend or route.backend == "portable":
        return
    if call.input.is_cpu:
        other = choose(call._replace(fast=True), None).backend
        if other != route.backend:
            yield f"`fast` is off. It would move {subject} from {route.backend} to {other}."
        return
    # Only autotuning can tell, and to ask a back end whether it accepts would run its probe.
    line = candidates(call.operator, call.input.device.type, True)
    if rivals := [name for name in line if name != route.backend and name not in route.declined]:
        yield (
            f"`fast` is off. It would time {route.backend} against {' and '.join(rivals)} "
            f"for {subject}, and take the quickest."
        )
