"""The routes that ``info`` prints. They come from the same choice that a real call makes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from deform_compat.core.dtypes import FLOAT_DTYPES, dtype_name
from deform_compat.dispatch.functions import FUNCTIONS
from deform_compat.dispatch.routing import choose, serves
from deform_compat.operators.base import AnyOperator


class _Mode(NamedTuple):
    """Settings under which an operator's routes are shown."""

    title: str
    fast: bool
    forced: str | None = None


def describe_routes(device: str, forced: str | None) -> Iterator[str]:
    """``forced`` is the back end that the variable or the marker asks for, if there is one."""
    for operator in FUNCTIONS.values():
        for mode in _modes(operator, forced):
            yield f"{device}, {mode.title}"
            for dtype in FLOAT_DTYPES:
                inference = _route(operator, device, dtype, mode, training=False)
                training = _route(operator, device, dtype, mode, training=True)
                if inference == training:
                    yield f"  {dtype_name(dtype)}: {inference}"
                else:
                    yield f"  {dtype_name(dtype)}, inference: {inference}"
                    yield f"  {dtype_name(dtype)}, training: {training}"


def _modes(operator: AnyOperator, forced: str | None) -> Iterator[_Mode]:
    # An operator that torchvision lacks has no bits to keep, so all its calls are fast.
    is_always_fast = operator.sample().fast
    yield _Mode(operator.name, fast=is_always_fast)
    if not is_always_fast:
        yield _Mode(f"{operator.name}, fast", fast=True)
    if forced and serves(operator, forced):
        yield _Mode(f"{operator.name}, backend={forced}", fast=is_always_fast, forced=forced)


def _route(
    operator: AnyOperator, device: str, dtype: torch.dtype, mode: _Mode, training: bool
) -> str:
    try:
        call = operator.sample(**operator.typical, dtype=dtype, device=device)
        return str(choose(call._replace(fast=mode.fast, training=training), mode.forced))
    except Exception as error:  # The device may lack the dtype, or every back end may decline.
        return f"unavailable: {error}"
