"""The routes that ``info`` prints. They come from the same choice that a real call makes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from deform_compat.core.dtypes import FLOAT_DTYPES, dtype_name
from deform_compat.dispatch.functions import FUNCTIONS
from deform_compat.dispatch.routing import choose, serves
from deform_compat.operators.base import AnyOperator


def describe_routes(device: str, forced: str | None) -> Iterator[str]:
    for operator in FUNCTIONS.values():
        always_fast = operator.sample().fast
        modes: list[tuple[str, bool, str | None]] = [("", always_fast, None)]
        if not always_fast:
            modes.append((", fast", True, None))
        if forced and serves(operator, forced):
            modes.append((f", backend={forced}", always_fast, forced))
        for title, fast, backend in modes:
            yield f"{device}, {operator.name}{title}"
            for dtype in FLOAT_DTYPES:
                inference, training = (
                    _route(operator, device, dtype, backend, fast=fast, training=training)
                    for training in (False, True)
                )
                if inference == training:
                    yield f"  {dtype_name(dtype)}: {inference}"
                else:
                    yield f"  {dtype_name(dtype)}, inference: {inference}"
                    yield f"  {dtype_name(dtype)}, training: {training}"


def _route(operator: AnyOperator, device: str, dtype: Any, forced: Any, **mode: bool) -> str:
    try:
        call = operator.sample(**operator.typical, dtype=dtype, device=device)
        return str(choose(call._replace(**mode), forced))
    except Exception as error:  # the device may lack the dtype, or every back end decline
        return f"unavailable: {error}"
