"""Replacements for PyTorch copies of attention. Any call in doubt goes to the original."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deform_compat.core import old_torch, torch_state
from deform_compat.dispatch import functions  # noqa: F401 - it defines the dispatcher operators
from deform_compat.dispatch.path import compute
from deform_compat.dispatch.request import Request
from deform_compat.dispatch.routing import serves
from deform_compat.extensions.adapters import Named
from deform_compat.names import BACKENDS
from deform_compat.operators.attention import ATTENTION
from deform_compat.rebinding import agreement
from deform_compat.rebinding.arguments import TENSORS, Variant, read, variant_of
from deform_compat.rebinding.swap import CodeSwap
from deform_compat.settings import state

Function = Callable[..., Tensor]

_WITHOUT_ATTENTION = tuple(name for name in BACKENDS if not serves(ATTENTION, name))


def _replacement(
    parameters: str, swap: object, channels_first: bool = False, hook: str = ""
) -> Any:
    """``hook`` is a last parameter that only some releases have. We serve only its default."""
    if not isinstance(swap, CodeSwap):
        return None
    original: Function = swap.original
    found = inspect.signature(original, follow_wrapped=False).parameters
    names = parameters.split()
    by_position = all(p.kind == p.POSITIONAL_OR_KEYWORD for p in found.values())
    if list(found) not in (names, [*names, hook]) or not by_position:
        return None
    has_hook, default = hook in found, found[hook].default if hook in found else None
    verdicts: dict[Variant, bool] = {}

    @torch_state.constant_under_dynamo
    def agrees(locations: int, weights: int, as_tensor: bool) -> bool:
        variant = (locations, weights, as_tensor)
        if variant not in verdicts:
            verdicts[variant] = agreement.agrees(original, names, variant, channels_first)
        return verdicts[variant]

    def replacement(*arguments: Any) -> Tensor:
        is_hooked = has_hook and arguments[-1] is not default
        is_traced = torch_state.is_dynamo_tracing()
        served = swap.is_on and state.settings.backend not in _WITHOUT_ATTENTION
        may_be_recomputed = not is_traced and torch_state.has_saved_tensor_hooks()
        if may_be_recomputed:
            served = swap.history.is_served(served)
        if is_hooked or not served or (is_traced and not old_torch.DYNAMO_READS_OUR_CODE):
            return original(*arguments)
        given = dict(zip(names, arguments))
        request = _request(given, channels_first)
        if request is not None and agrees(*variant_of(given)):
            output = compute(request)
            if may_be_recomputed:
                swap.outlast(output)
            return output.to(_dtype(given))
        return original(*arguments)

    return replacement


def _request(given: Named, channels_first: bool) -> Request | None:
    tensors = [given[name] for name in TENSORS]
    if (
        not all(isinstance(tensor, Tensor) for tensor in tensors)
        or given.get("method", "default") != "default"
        or torch_state.is_exporting()
        or torch_state.needs_decomposition(tensors)
        or not (torch_state.is_dynamo_tracing() or all(map(torch_state.is_ordinary, tensors)))
    ):
        return None
    try:
        return read(given, channels_first)
    except (RuntimeError, IndexError, ZeroDivisionError):
        return None  # the original accepts it, or says why not


def _dtype(given: Named) -> torch.dtype:
    """What ``grid_sample`` and a weighted sum would give."""
    value = given["value"]
    autocast = torch_state.is_autocast_enabled(value.device.type)
    other = torch.float32 if autocast else given["attention_weights"].dtype
    return torch.promote_types(value.dtype, other)


_USUAL = "value value_spatial_shapes sampling_locations attention_weights"

usual = partial(_replacement, _USUAL)
with_points = partial(_replacement, f"{_USUAL} num_points_list method")
rfdetr = partial(
    _replacement, f"{_USUAL} value_spatial_shapes_hw", channels_first=True, hook="grid_sample"
)
method = partial(
    _replacement,
    "self value value_spatial_shapes value_spatial_shapes_list level_start_index "
    "sampling_locations attention_weights im2col_step",
)
