"""First-use proof for back ends whose hardware the project's tests cannot count on."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from deform_compat.checking.comparison import measure
from deform_compat.core.device import device_named
from deform_compat.core.dtypes import dtype_name
from deform_compat.core.torch_state import is_ordinary_eager, is_out_of_memory
from deform_compat.operators.backend import Backend
from deform_compat.operators.base import CallT
from deform_compat.process.import_hook import one_line, warn
from deform_compat.process.locks import Lock


class FailedProbe(str):
    """A reason to decline that is a fault, and not a limit."""


Calls = Callable[[], Sequence[Any]]
_GROSS_ERROR = 3e-2  # a TPU, for one, multiplies float32 in bfloat16

_verdicts: dict[Hashable, str | None] = {}
_warned: set[str] = set()
_lock = Lock()


def probe(
    backend: Backend[CallT],
    device: torch.device,
    key: Hashable,
    subject: object,
    tiny_calls: Calls,
    backward: bool = True,
    last_resort: bool = False,
) -> list[str]:
    """Reasons to decline: none if the back end gets the tiny calls right. Runs once per key.

    ``subject`` prints as what is being proved, such as "1x1 kernels in float32".
    The ``last_resort`` declines only for a gross fault, and not for want of a probe.
    """
    key = (type(backend), device, key, backward)
    if key not in _verdicts:
        if not is_ordinary_eager(()) or device_named(device.type).is_capturing():
            unproved = f"it has had no probe for {subject}, and none can run during graph capture"
            return [] if last_resort else [unproved]
        # The backward stays on this thread: autograd's own may be waiting for the lock.
        with _lock, torch.autograd.set_multithreading_enabled(False):
            if key not in _verdicts:
                forgiven = _GROSS_ERROR * last_resort
                _verdicts[key] = _verdict(backend, subject, tiny_calls, backward, forgiven)
    verdict = _verdicts[key]
    return [verdict] if verdict else []


def probe_samples(
    backend: Backend[CallT], call: CallT, options: Sequence[Any], last_resort: bool = False
) -> list[str]:
    """On the operator's samples with each of these options, in the call's dtype and device."""
    device, dtype = call.input.device, call.input.dtype

    def calls() -> list[CallT]:
        return [call.operator.sample(device=device, dtype=dtype, **one) for one in options]

    subject = f"{call.operator.name} in {dtype_name(dtype)} on {device}"
    return probe(backend, device, dtype, subject, calls, call.training, last_resort)


def _verdict(
    backend: Backend[Any], subject: object, calls: Calls, backward: bool, forgiven: float
) -> str | None:
    try:
        with torch.inference_mode(False):
            found = (one for call in calls() for one in measure(backend, call, backward))
            failure = next((str(d) for d in found if not (d.ok or d.error <= forgiven)), None)
    except NotImplementedError as error:  # a limit of the device, and no fault
        return f"the device lacks an operator for {subject} ({one_line(error)[:200]})"
    except Exception as error:
        if is_out_of_memory(error):
            raise  # says nothing about the kernel, so it must not be remembered
        failure = one_line(error)
    if failure is None:
        return None
    verdict = FailedProbe(f"failed its probe for {subject}: {failure}")
    if backend.name not in _warned:
        _warned.add(backend.name)
        warn(
            f"the {backend.name} back end {verdict}. It will not get such calls. "
            f"Please report what `deform-compat check` prints."
        )
    return verdict
