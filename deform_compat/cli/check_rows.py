"""The rows that ``check`` prints: one for each device, operator, back end and dtype."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from deform_compat.checking.cases import NAN_OFFSETS, cases
from deform_compat.checking.comparison import Difference, compare, measure
from deform_compat.checking.probe import FailedProbe
from deform_compat.cli.devices import load_plugin, present_devices
from deform_compat.core.device import device_named
from deform_compat.core.dtypes import FLOAT_DTYPES, dtype_name
from deform_compat.core.torch_state import needs_decomposition
from deform_compat.dispatch.functions import FUNCTIONS
from deform_compat.dispatch.routing import candidates, load_backend
from deform_compat.operators.backend import Backend
from deform_compat.operators.base import AnyOperator
from deform_compat.process.import_hook import import_failure, one_line


@dataclass
class Row:
    device: str
    operator: str
    backend: str
    dtype: str
    errors: dict[str, dict[str, float]] = field(default_factory=dict)  # by case, then by result
    failures: list[str] = field(default_factory=list)
    declined: dict[str, list[str]] = field(default_factory=dict)  # by case
    notes: list[str] = field(default_factory=list)

    @property
    def status(self) -> str:
        return "failed" if self.failures else "ok" if self.errors else "declined"

    def as_json(self) -> dict[str, Any]:
        """JSON has no infinity, which is the error of a misplaced NaN."""
        errors = {
            case: {name: error if math.isfinite(error) else None for name, error in found.items()}
            for case, found in self.errors.items()
        }
        return {**asdict(self), "errors": errors, "status": self.status}

    def __str__(self) -> str:
        if self.errors:
            worst = max(error for found in self.errors.values() for error in found.values())
            declined = f" ({len(self.declined)} declined)" if self.declined else ""
            summary = f"{len(self.errors)} cases{declined}, largest error {worst:.1e}"
        else:
            summary = "; ".join(next(iter(self.declined.values()), []))
        status = "FAILED" if self.failures else self.status
        line = f"  {self.operator:<17}{self.backend:<13}{self.dtype:<9}{status:<9}{summary}"
        return "\n      ".join([line.rstrip(), *self.failures, *self.notes])


def resolve_devices(requested: list[str] | None) -> tuple[dict[str, str], list[str]]:
    """The devices to check with their hardware, and a complaint about each that is absent."""
    kinds = {name: name.partition(":")[0] for name in requested or ()}
    faults = {kind: load_plugin(device_named(kind), True) for kind in set(kinds.values())}
    present = present_devices()
    if not requested:
        return present, []
    devices, complaints = {}, []
    for name in requested:
        found = {d: hardware for d, hardware in present.items() if name in (d, d.partition(":")[0])}
        # Some, such as xla, work without being listed.
        if not found and (error := _cannot_hold(torch.float32, name)):
            error = faults[kinds[name]] or error
            complaints.append(f"device {name!r} is absent ({error}); found {', '.join(present)}")
        else:
            devices.update(found or {name: ""})
    return devices, complaints


def check_device(device: str) -> Iterator[Row]:
    kind = torch.device(device).type
    asked = itertools.product(FUNCTIONS.values(), (False, True))
    pairs = {(one, name): None for one, fast in asked for name in candidates(one, kind, fast)}
    # Such an import may rewire torch, so the others are checked before it.
    opt_in = device_named(kind).opt_in
    for operator, name in sorted(pairs, key=lambda pair: not set(opt_in).isdisjoint(pair)):
        absent = import_failure(name) if name in opt_in else None
        for dtype in FLOAT_DTYPES:
            row = Row(device, operator.name, name, dtype_name(dtype))
            if reason := absent or _cannot_hold(dtype, device):
                row.declined["all"] = [reason]
            else:
                _fill(row, operator, dtype)
            yield row


def _fill(row: Row, operator: AnyOperator, dtype: torch.dtype) -> None:
    try:
        backend = load_backend(operator, row.backend)
        for case, call in cases(operator, dtype, row.device):
            try:
                _check_case(row, backend, case, call)
            except Exception as error:
                row.failures.append(f"{case}: {one_line(error)}")
    except Exception as error:  # a crashed kernel can leave the device unable to make tensors
        row.failures.append(one_line(error))
    row.notes = list(dict.fromkeys(row.notes))


def _check_case(row: Row, backend: Backend[Any], case: str, call: Any) -> None:
    if needs_decomposition(call.tensors):
        row.notes.append("outputs only: the device gets the decomposition, and differentiates it")
        output = call.operator.decomposition(call)
        return _enter(row, case, compare(call, {"output": output}, None, backend.rounding(call)))
    # The reference does not define gradients at a NaN offset.
    for backward in (False,) if case == NAN_OFFSETS else (True, False):
        call = call._replace(training=backward)
        reasons = backend.reasons(call)
        probes = [reason for reason in reasons if isinstance(reason, FailedProbe)]
        if reasons == probes:  # a failed probe is what this command is for, so it runs anyway
            break
        if backward and not backend.reasons(call._replace(training=False)):
            row.notes.append(f"outputs only: {'; '.join(reasons)}")
    else:
        row.declined[case] = reasons
        return
    row.failures += [f"{case}: {reason}" for reason in probes]
    _enter(row, case, measure(backend, call, backward))


def _enter(row: Row, case: str, differences: list[Difference]) -> None:
    row.errors[case] = {difference.name: difference.error for difference in differences}
    if wrong := [str(difference) for difference in differences if not difference.ok]:
        row.failures.append(f"{case}: {', '.join(wrong)}")


def _cannot_hold(dtype: torch.dtype, device: str) -> str | None:
    try:
        held = torch.zeros(1, dtype=dtype).to(device)
        held.cpu()
    except Exception as error:
        return one_line(error)
    return None if held.dtype == dtype else f"the device has no {dtype_name(dtype)}"
