"""Lets a back end work out its plan once for each shape of call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from deform_compat.operators.base import Call
from deform_compat.operators.calls import without_tensors

Plan = TypeVar("Plan")

plans: dict[Hashable, Any] = {}

_MOST_PLANS = 4096

_MISSING = object()  # A plan may be None.


def by_shapes(plan: Callable[..., Plan]) -> Callable[..., Plan]:
    """Remembers ``plan(call, *more)``, which may read only the call's shapes, options and dtype."""

    @functools.wraps(plan)
    def remembered(call: Call, *more: Hashable) -> Plan:
        shapes = [None if tensor is None else tensor.shape for tensor in call.tensors]
        key = (plan, call.input.dtype, without_tensors(call), *shapes, *more)
        found: Plan = plans.get(key, _MISSING)
        if found is _MISSING:
            if len(plans) >= _MOST_PLANS:
                plans.clear()
            found = plan(call, *more)
            plans[key] = found
        return found

    return remembered
