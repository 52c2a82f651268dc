"""The rows that ``check`` prints: one for each device, operator, back end and dtype."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

import torch

from deform_compat.checking.cases import NAN_OFFSETS, cases
from deform_compat.checking.comparison import Difference, compare, measure
from deform_compat.checking.probe import FailedProbe
from deform_compat.core.device import device_named
from deform_compat.core.differentiation import needs_decomposition
from deform_compat.core.dtypes import FLOAT_DTYPES, dtype_name
from deform_compat.core.present_devices import why_it_cannot_hold
from deform_compat.dispatch.functions import FUNCTIONS
from deform_compat.dispatch.routing import candidates, load_backend
from deform_compat.operators.backend import AnyBackend
from deform_compat.operators.base import AnyOperator, Call
from deform_compat.process.failures import import_failure, one_line


@dataclass
class Row:
    """Its fields are keys of the JSON document."""

    device: str
    operator: str
    backend: str
    dtype: str
    # For each case that ran, the relative error of its output and of each gradient.
    errors: dict[str, dict[str, float]] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    # For each case that did not run, the back end's reasons.
    declined: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add_results(self, case: str, differences: list[Difference]) -> None:
        self.errors[case] = {difference.name: difference.error for difference in differences}
        wrong = [str(difference) for difference in differences if not difference.ok]
        if wrong:
            self.failures.append(f"{case}: {', '.join(wrong)}")

    def add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    @property
    def status(self) -> str:
        if self.failures:
            return "failed"
        has_run = bool(self.errors)
        return "ok" if has_run else "declined"

    def as_json(self) -> dict[str, object]:
        errors = {}
        for case, by_result in self.errors.items():
            errors[case] = {name: _finite_or_none(error) for name, error in by_result.items()}
        return {**asdict(self), "errors": errors, "status": self.status}

    def __str__(self) -> str:
        status = "FAILED" if self.failures else self.status
        columns = f"  {self.operator:<17}{self.backend:<13}{self.dtype:<9}{status:<9}"
        first_line = (columns + self._summary()).rstrip()
        return "\n      ".join([first_line, *self.failures, *self.notes])

    def _summary(self) -> str:
        if not self.errors:
            reasons_of_first_case = next(iter(self.declined.values()), [])
            return "; ".join(reasons_of_first_case)
        largest = max(error for by_result in self.errors.values() for error in by_result.values())
        declined = f" ({len(self.declined)} declined)" if self.declined else ""
        return f"{len(self.errors)} cases{declined}, largest error {largest:.1e}"


def _finite_or_none(error: float) -> float | None:
    """JSON has no infinity, which is the error of a misplaced NaN."""
    return error if math.isfinite(error) else None


class _Subject(NamedTuple):
    operator: AnyOperator
    backend: str


def check_device(device: str) -> Iterator[Row]:
    device_type = torch.device(device).type
    opt_in = device_named(device_type).opt_in
    # An opt-in back end needs an import that may rewire torch, so the others are checked first.
    subjects = sorted(_subjects(device_type), key=lambda subject: subject.backend in opt_in)
    for operator, backend in subjects:
        import_error = import_failure(backend) if backend in opt_in else None
        for dtype in FLOAT_DTYPES:
            row = Row(device, operator.name, backend, dtype_name(dtype))
            obstacle = import_error or why_it_cannot_hold(device, dtype)
            if obstacle:
                row.declined["all"] = [obstacle]
            else:
                _check_cases(row, operator, dtype)
            yield row


def _subjects(device_type: str) -> list[_Subject]:
    """Each operator with each back end that may take its calls, with or without ``fast``."""
    subjects = []
    for operator in FUNCTIONS.values():
        for fast in (False, True):
            for backend in candidates(operator, device_type, fast):
                subject = _Subject(operator, backend)
                if subject not in subjects:
                    subjects.append(subject)
    return subjects


def _check_cases(row: Row, operator: AnyOperator, dtype: torch.dtype) -> None:
    try:
        backend = load_backend(operator, row.backend)
        for case, call in cases(operator, dtype, row.device):
            try:
                _check_case(row, backend, case, call)
            except Exception as error:
                row.failures.append(f"{case}: {one_line(error)}")
    except Exception as error:  # A crashed kernel can leave the device unable to make tensors.
        row.failures.append(one_line(error))


def _check_case(row: Row, backend: AnyBackend, case: str, call: Call) -> None:
    """Checks the gradients too if the back end gives them, and otherwise the output alone."""
    if needs_decomposition(call.tensors):
        row.add_note("outputs only: the device gets the decomposition, and differentiates it")
        results = {"output": call.operator.decomposition(call)}
        row.add_results(case, compare(call, results, None, backend.rounding(call)))
        return

    training = call._replace(training=True)
    inference = call._replace(training=False)
    if case != NAN_OFFSETS:  # The reference does not define gradients at a NaN offset.
        reasons = backend.reasons(training)
        if _can_be_tried(reasons):
            _try(row, backend, case, training, failed_probes=reasons)
            return
        if not backend.reasons(inference):
            row.add_note(f"outputs only: {'; '.join(reasons)}")

    reasons = backend.reasons(inference)
    if _can_be_tried(reasons):
        _try(row, backend, case, inference, failed_probes=reasons)
    else:
        row.declined[case] = reasons


def _can_be_tried(reasons: list[str]) -> bool:
    """A failed probe does not stop a case, because this command is there to show such faults."""
    return all(isinstance(reason, FailedProbe) for reason in reasons)


def _try(row: Row, backend: AnyBackend, case: str, call: Call, failed_probes: list[str]) -> None:
    row.failures += [f"{case}: {reason}" for reason in failed_probes]
    row.add_results(case, measure(backend, call, backward=call.training))
