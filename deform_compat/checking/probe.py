"""Has a back end prove itself at first use, where our tests cannot count on its hardware."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import torch

from deform_compat.checking.comparison import measure
from deform_compat.core.device import device_named
from deform_compat.core.dtypes import dtype_name
from deform_compat.core.errors import is_out_of_memory
from deform_compat.core.tensor_kinds import is_ordinary_eager
from deform_compat.operators.backend import AnyBackend, Backend
from deform_compat.operators.base import Call, CallT, SampleOptions
from deform_compat.process.failures import one_line, warn
from deform_compat.process.locks import Lock

# The last resort may be off by this much. A TPU, for one, multiplies float32 in bfloat16.
_GROSS_ERROR = 3e-2
_MOST_QUOTED_CHARACTERS = 200


class FailedProbe(str):
    """A reason to decline that is a fault, and not a limit."""


_verdicts: dict[Hashable, str | None] = {}  # A reason to decline, or None for a pass.
_warned: set[str] = set()  # The names of the back ends whose failure the user has heard of.
_lock = Lock()


def probe(
    backend: Backend[CallT],
    device: torch.device,
    key: Hashable,
    subject: object,
    tiny_calls: Callable[[], Sequence[CallT]],
    backward: bool = True,
    last_resort: bool = False,
) -> list[str]:
    """The back end's reasons to decline: none if it gets the tiny calls right.

    Args:
        key: tells this back end's probes apart. Each runs once for each device.
        subject: prints as what is being proved, such as "1x1 kernels in float32".
        tiny_calls: makes the calls. It is not called if the verdict is known.
        backward: whether the gradients are checked too.
        last_resort: no other back end is left. So this one declines only for a gross fault, and
            never because no probe could run.
    """
    question = (type(backend), device, key, backward)
    if question not in _verdicts:
        if not is_ordinary_eager(()) or device_named(device.type).is_capturing_launches():
            if last_resort:
                return []
            return [f"it has had no probe for {subject}, and none can run during graph capture"]
        # The backward stays on this thread, since autograd's own may be waiting for the lock.
        with _lock, torch.autograd.set_multithreading_enabled(False):
            if question not in _verdicts:  # Another thread may have answered it meanwhile.
                forgiven = _GROSS_ERROR if last_resort else 0.0
                _verdicts[question] = _verdict(backend, subject, tiny_calls, backward, forgiven)
    verdict = _verdicts[question]
    return [] if verdict is None else [verdict]


def probe_samples(
    backend: Backend[CallT],
    call: CallT,
    options: Sequence[SampleOptions],
    last_resort: bool = False,
) -> list[str]:
    """``probe``, on a sample call for each set of options, in this call's dtype and device."""
    device = call.input.device
    dtype = call.input.dtype

    def tiny_calls() -> list[CallT]:
        return [call.operator.sample(device=device, dtype=dtype, **layer) for layer in options]

    subject = f"{call.operator.name} in {dtype_name(dtype)} on {device}"
    key = (call.operator.name, dtype)  # One back end may serve both images and volumes.
    return probe(backend, device, key, subject, tiny_calls, call.training, last_resort)


def _verdict(
    backend: AnyBackend,
    subject: object,
    tiny_calls: Callable[[], Sequence[Call]],
    backward: bool,
    forgiven: float,
) -> str | None:
    """The reason to decline, or None if the back end passes."""
    try:
        with torch.inference_mode(False):
            failure = _first_failure(backend, tiny_calls(), backward, forgiven)
    except NotImplementedError as error:  # This is a limit of the device, and no fault.
        quoted = one_line(error)[:_MOST_QUOTED_CHARACTERS]
        return f"the device lacks an operator for {subject} ({quoted})"
    except Exception as error:
        if is_out_of_memory(error):
            raise  # It says nothing about the kernel, so it must not be remembered.
        failure = one_line(error)
    if failure is None:
        return None
    verdict = FailedProbe(f"failed its probe for {subject}: {failure}")
    _warn_once(backend, verdict)
    return verdict


def _first_failure(
    backend: AnyBackend, calls: Sequence[Call], backward: bool, forgiven: float
) -> str | None:
    for call in calls:
        for difference in measure(backend, call, backward):
            passes = difference.ok or difference.error <= forgiven
            if not passes:
                return str(difference)
    return None


def _warn_once(backend: AnyBackend, verdict: FailedProbe) -> None:
    if backend.name not in _warned:
        _warned.add(backend.name)
        warn(
            f"the {backend.name} back end {verdict}. It will not get such calls. "
            f"Please report what `deform-compat check` prints."
        )
