"""Replacements for PyTorch copies of attention. Any call in doubt goes to the original."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deform_compat.core import torch_state
from deform_compat.dispatch import functions  # noqa: F401 - it defines the dispatcher operators
from deform_compat.dispatch.path import compute
from deform_compat.dispatch.request import Request
from deform_compat.dispatch.routing import serves
from deform_compat.extensions.adapters import Named
from deform_compat.extensions.rebinding import contest
from deform_compat.extensions.rebinding.spellings import TENSORS, Variant, read, variant_of
from deform_compat.extensions.rebinding.swap import can_swap_code
from deform_compat.operators.attention import ATTENTION
from deform_compat.startup import state
from deform_compat.startup.names import BACKENDS

Function = Callable[..., Tensor]

_OLD_DYNAMO = bool(torch.__version__ < "2.6")  # it cannot trace the adapter
_WITHOUT_ATTENTION = tuple(name for name in BACKENDS if not serves(ATTENTION, name))


def _replacement(
    parameters: str, original: Function, channels_first: bool = False, hook: str = ""
) -> Any:
    """``hook`` is a last parameter that only some releases have. We serve only its default."""
    found = inspect.signature(original, follow_wrapped=False).parameters
    names = parameters.split()
    by_position = all(p.kind == p.POSITIONAL_OR_KEYWORD for p in found.values())
    if list(found) not in (names, [*names, hook]) or not by_position or not can_swap_code(original):
        return None
    has_hook, default = hook in found, found[hook].default if hook in found else None
    verdicts: dict[Variant, bool] = {}
    races: dict[Hashable, bool] = {}

    @torch_state.constant_under_dynamo
    def agrees(locations: int, weights: int, as_tensor: bool) -> bool:
        variant = (locations, weights, as_tensor)
        if variant not in verdicts:
            verdicts[variant] = contest.agrees(original, names, variant, channels_first)
        return verdicts[variant]

    def wins(given: Named, request: Request) -> bool:
        if given["value"].device.type == "cpu" or state.settings.backend:
            return True
        return not torch_state.is_compiling() and contest.is_faster(
            original, given, request.call, races
        )

    def replacement(*arguments: Any) -> Tensor:
        is_hooked = has_hook and arguments[-1] is not default
        if is_hooked or (_OLD_DYNAMO and torch_state.is_dynamo_tracing()):
            return original(*arguments)
        given = dict(zip(names, arguments))
        request = _request(given, channels_first)
        if request is not None and agrees(*variant_of(given)) and wins(given, request):
            return compute(request).to(_dtype(given))
        return original(*arguments)

    return replacement


def _request(given: Named, channels_first: bool) -> Request | None:
    tensors = [given[name] for name in TENSORS]
    if (
        not all(isinstance(tensor, Tensor) for tensor in tensors)
        or given.get("method", "default") != "default"
        or state.settings.backend in _WITHOUT_ATTENTION
        or torch_state.is_exporting()
        or torch_state.needs_plain_form(tensors)
        or not (torch_state.is_dynamo_tracing() or all(map(torch_state.is_plain, tensors)))
    ):
        return None
    value = given["value"]
    if value.requires_grad and value.is_cpu and value.dim() == 4 and value.shape[0] == 1:
        given = {**given, "value": _PixelsLastGradient.apply(value, 3 if channels_first else 1)}
    try:
        return read(given, channels_first)
    except (RuntimeError, IndexError, ZeroDivisionError):
        return None  # the original accepts it, or says why not


class _PixelsLastGradient(torch.autograd.Function):
    """Lays the gradient out as ``grid_sample`` does.

    For one image on a CPU, torch's batch norm misreads ours once it has been reshaped, and gives
    wrong gradients. D-FINE has one right before its attention.
    """

    @staticmethod
    def forward(ctx: Any, value: Tensor, pixels: int) -> Tensor:
        ctx.pixels = pixels
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        moved = grad[0].movedim(ctx.pixels - 1, 2)
        copy = moved.flatten(0, 1).contiguous()  # a matrix has a much quicker transpose
        return copy.view(1, *moved.shape).movedim(3, ctx.pixels), None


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
