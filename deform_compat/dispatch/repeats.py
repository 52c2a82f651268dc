"""Remembers the work on a call that comes again, since that work costs more than a tiny kernel.

Two things are remembered:

    what validation found   under the call's signature: all that validation can see of it
    the routing decision    under that signature and the ``Circumstances``: all else that decides it

The rule for staleness is that each key holds everything that its entry depends on. So no entry ever
has to be withdrawn: after a change, the key is different and the lookup misses. Whoever makes
validation or routing depend on something new must add it to the key.

A decision is not remembered while a trial that could change it has been put off. Nor is one on a
device that does not list its ``conditions``. Only the CPU and CUDA list theirs.
"""

from __future__ import annotations

import marshal
from collections.abc import Hashable
from typing import NamedTuple

import torch

from deform_compat.core import tensor_kinds, torch_state
from deform_compat.core.device import device_of, device_type_of
from deform_compat.dispatch import timings
from deform_compat.dispatch.decision import Decision, decide
from deform_compat.operators.base import AnyOperator, Call, Options, Tensors
from deform_compat.operators.calls import input_of, without_tensors
from deform_compat.settings.state import Settings

# A table that reaches its limit is emptied, which is simpler than to track the oldest entry.
_MOST_SIGNATURES = 4096
_MOST_DECISIONS = 16  # For one signature.
_MARSHAL_VERSION = 2  # The last one that writes equal values alike, whatever their identity.


class Circumstances(NamedTuple):
    """All that decides a route, apart from the call's signature."""

    settings: Settings  # By identity. Each ``patch()`` makes a new one.
    forced: str | None
    training: bool
    deterministic_mode: int  # Off, warn only, or strict.
    device_conditions: Hashable  # Such as the CPU's number of threads, or whether CUDA uses TF32.
    timings_revision: int


class Repeat:
    """What is known of the calls that have one signature."""

    def __init__(
        self, call: Call, casts: list[torch.dtype | None], result_dtype: torch.dtype | None
    ) -> None:
        """``casts`` has the dtype that autocast gave each tensor, or None if it left it alone."""
        self.result_dtype = result_dtype
        self._outline = without_tensors(call)
        self._casts = casts if any(casts) else None
        self._decisions: dict[Circumstances, Decision] = {}

    def call_on(self, tensors: Tensors) -> Call:
        """The call that validation would make of these tensors."""
        if self._casts is None:
            return self._outline.with_tensors(tensors)
        return self._outline.with_tensors(
            tensor if tensor is None or dtype is None else tensor.to(dtype)
            for tensor, dtype in zip(tensors, self._casts)
        )

    def decision(self, call: Call, settings: Settings, forced: str | None) -> Decision:
        """What ``decide`` gives, with the back end's quicker forward for such calls."""
        device = device_of(call.input)
        conditions = device.conditions(call.input)
        if conditions is None:  # We do not know what the routes of this device depend on.
            return decide(call, forced)
        mode = torch.get_deterministic_debug_mode()
        circumstances = Circumstances(
            settings, forced, call.training, mode, conditions, timings.revision
        )
        remembered = self._decisions.get(circumstances)
        if remembered is not None:
            return remembered

        decision = decide(call, forced)
        # While a device records a graph of launches, no back end can be probed or timed.
        if not decision.is_measured or device.is_capturing_launches():
            return decision
        if not call.training and 0 not in call.output_shape:
            decision = decision._replace(prepared=decision.backend.prepared(call))
        if len(self._decisions) >= _MOST_DECISIONS:
            self._decisions.clear()
        self._decisions[circumstances] = decision
        return decision


_repeats: dict[Hashable, Repeat] = {}


def signature_of(
    operator: AnyOperator, tensors: Tensors, options: Options, in_kernel: bool
) -> Hashable | None:
    """All that validation can see of a call, or None if the arguments are too unusual to tell."""
    try:
        device_type = device_type_of(input_of(tensors))
        is_autocast = not in_kernel and torch_state.is_autocast_enabled(device_type)
        # The options themselves would not do as a key: a list has no hash, and a stride of 1.0,
        # which is an error, equals a stride of 1. marshal is quicker than a walk through them.
        written_options = marshal.dumps(tuple(options), _MARSHAL_VERSION)  # type: ignore[arg-type]
        return operator, is_autocast, written_options, *map(tensor_kinds.traits, tensors)
    except (AttributeError, RuntimeError, ValueError):
        return None  # Validation will say what is wrong, if anything is.


def recall(signature: Hashable | None) -> Repeat | None:
    return _repeats.get(signature)


def remember(
    signature: Hashable | None,
    given: Tensors,
    options: Options,
    call: Call,
    result_dtype: torch.dtype | None,
) -> None:
    """Keeps what validation made of a call, if it did no more to the tensors than to cast them."""
    if signature is None or not tensor_kinds.is_ordinary_eager(given):
        return
    if not all(_is_literal(option) for option in options):
        return
    casts: list[torch.dtype | None] = []
    for before, after in zip(given, call.tensors):
        if after is before:
            casts.append(None)
        elif result_dtype is None or before is None or after is None or before.shape != after.shape:
            return
        else:
            casts.append(after.dtype)
    if len(_repeats) >= _MOST_SIGNATURES:
        _repeats.clear()
    _repeats[signature] = Repeat(call, casts, result_dtype)


def forget() -> None:
    """For whoever changes a back end itself, as tests do. No key can show such a change."""
    _repeats.clear()


def _is_literal(option: object) -> bool:
    """marshal takes NumPy's values too, but writes their memory without its type or shape."""
    if type(option) is tuple or type(option) is list:
        return all(_is_literal(item) for item in option)
    return option is None or type(option) in (int, float, bool, str)
