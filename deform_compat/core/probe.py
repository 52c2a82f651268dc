"""First-use proof for back ends whose hardware the project's tests cannot count on."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable, Sequence

import torch

from deform_compat.core.backend import Backend
from deform_compat.core.calls import CallT
from deform_compat.core.comparison import measure

_verdicts: dict[Hashable, str | None] = {}
_warned: set[str] = set()
_lock = threading.RLock()


def probe(
    backend: Backend[CallT],
    key: Hashable,
    subject: str,
    tiny_calls: Callable[[], Sequence[CallT]],
    backward: bool = True,
) -> list[str]:
    """Reasons to decline: none if the back end gets the tiny calls right. Runs once per key.

    ``subject`` names what is being proved, such as "1x1 kernels in float32".
    """
    key = (type(backend), key, backward)
    if key not in _verdicts:
        with _lock:
            if key not in _verdicts:
                failure = _first_failure(backend, tiny_calls, backward)
                _verdicts[key] = failure and f"failed its probe for {subject}: {failure}"
                if failure and backend.name not in _warned:
                    _warned.add(backend.name)
                    warnings.warn(
                        f"deform_compat: the {backend.name} back end {_verdicts[key]}. Such calls "
                        f"go to another back end. Please report what `deform-compat check` prints.",
                        RuntimeWarning,
                        stacklevel=2,
                    )
    verdict = _verdicts[key]
    return [verdict] if verdict else []


def forget_probes() -> None:
    with _lock:
        _verdicts.clear()
        _warned.clear()


def _first_failure(
    backend: Backend[CallT], tiny_calls: Callable[[], Sequence[CallT]], backward: bool
) -> str | None:
    try:
        with torch.inference_mode(False):
            for call in tiny_calls():
                for difference in measure(backend, call, backward):
                    if not difference.ok:
                        return str(difference)
    except Exception as error:
        if isinstance(error, MemoryError) or "out of memory" in str(error):
            raise  # says nothing about the kernel, so it must not be remembered
        return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    return None
