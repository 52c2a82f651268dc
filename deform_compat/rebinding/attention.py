"""Replacements for PyTorch copies of attention. Any call in doubt goes to the original."""

from __future__ import annotations

import functools
import inspect
import re
from contextlib import ExitStack
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from deform_compat.core import old_torch, torch_state
from deform_compat.dispatch import functions  # noqa: F401 - it defines the dispatcher operators
from deform_compat.dispatch.path import compute
from deform_compat.dispatch.routing import serves
from deform_compat.export.decomposition import is_forced
from deform_compat.extensions.adapters import Named
from deform_compat.names import BACKENDS
from deform_compat.operators.attention import ATTENTION
from deform_compat.process.import_hook import one_line, warn
from deform_compat.rebinding import agreement, arguments
from deform_compat.rebinding.arguments import BY_LEVEL, PIXELS_FIRST, PIXELS_LAST, Variant
from deform_compat.rebinding.swap import CodeSwap, swap_of
from deform_compat.settings import state

_WITHOUT_ATTENTION = tuple(name for name in BACKENDS if not serves(ATTENTION, name))


def rebind(name: str, function: Any, undo: ExitStack) -> None:
    notes = state.findings.setdefault(name, set())
    if type(function) is not FunctionType or function.__closure__:
        notes.add("left: it is not a plain Python function")
    elif (swap := swap_of(function, lambda swap: _replacement(name, swap, notes))).replacement:
        swap.switch_on(undo)


def _replacement(name: str, swap: CodeSwap, notes: set[str]) -> Any:
    original, parameters = swap.original, inspect.signature(swap.original).parameters
    names, known = list(parameters), [k for k in parameters if k in arguments.KNOWN]
    # A parameter that we do not know is served at its default.
    defaults = [(k, one.default) for k, one in parameters.items() if k not in known]
    if not set(arguments.REQUIRED) <= set(known) or any(
        one.kind != one.POSITIONAL_OR_KEYWORD or (k not in known and one.default is one.empty)
        for k, one in parameters.items()
    ):
        notes.add(f"left: its parameters are ({', '.join(names)})")
        return None
    layouts: dict[Variant, str] = {}

    @torch_state.constant_under_dynamo
    def layout_of(locations: int, weights: int, as_tensor: bool, by_level: bool) -> str:
        """The one in which it agrees with us, or nothing."""
        variant = (locations, weights, as_tensor, by_level)
        if variant not in layouts:
            layouts[variant] = _agreeing_layout(name, original, known, variant, notes)
        return layouts[variant]

    @torch_state.constant_under_dynamo
    def note_left(why: str) -> None:
        notes.add(f"left for some calls: {why}")

    def replacement(*values: Any) -> Any:
        is_traced, given = torch_state.is_dynamo_tracing(), dict(zip(names, values))
        served = swap.is_on
        if served and state.settings.backend in _WITHOUT_ATTENTION:
            note_left(f"`backend={state.settings.backend}` has no attention")
            served = False
        may_be_recomputed = not is_traced and torch_state.has_saved_tensor_hooks()
        if may_be_recomputed:
            served = swap.history.is_served(served)
        if not served:
            return original(*values)
        if is_traced and not old_torch.DYNAMO_READS_OUR_CODE:
            note_left("torch.compile before torch 2.6 cannot trace ours")
            return original(*values)
        why = _doubt(given, defaults)
        if not why and (layout := layout_of(*arguments.variant_of(given))):
            try:
                request = arguments.read(given, layout)
            except (RuntimeError, IndexError, ZeroDivisionError) as error:
                # The original accepts them, or says why not. Dynamo cannot read an error.
                why = "we would refuse its arguments"
                why += "" if is_traced else f" ({_without_sizes(one_line(error))})"
            else:
                output = compute(request)
                if may_be_recomputed:
                    swap.outlast(output)
                return output.to(_dtype(given))
        if why:
            note_left(why)
        return original(*values)

    return replacement


def _agreeing_layout(
    name: str, original: Any, known: list[str], variant: Variant, notes: set[str]
) -> str:
    faults = []
    for layout in [BY_LEVEL] if variant[-1] else [PIXELS_FIRST, PIXELS_LAST]:
        check = functools.partial(agreement.of_attention, original, known, variant, layout)
        faults.append(agreement.first_fault(check))
        if faults[-1] is None:
            notes.add(state.TAKEN)
            return layout
    notes.add(f"left: it does not agree with deform_attention ({faults[0]})")
    warn(f"{name} does not agree with deform_attention ({faults[0]}), so it keeps its calls.")
    return ""


def _doubt(given: Named, defaults: list[tuple[str, Any]]) -> str | None:
    value, locations, weights = [given[name] for name in arguments.TENSORS]
    tensors = [*(value if isinstance(value, (list, tuple)) else [value]), locations, weights]
    if given.get("method", "default") != "default":
        return _unserved_option("method", given["method"])
    for option, default in defaults:
        if given[option] is not default:
            return _unserved_option(option, given[option])
    if not all(isinstance(tensor, Tensor) for tensor in tensors) or len(tensors) < 3:
        return "an argument is not a tensor"
    if torch_state.is_exporting():
        return None if is_forced() else "it is being exported"
    if torch_state.needs_decomposition(tensors):
        return "under torch.func, or a lazy device's modes"
    if not (torch_state.is_dynamo_tracing() or all(map(torch_state.is_ordinary, tensors))):
        return "a tensor is a subclass or has no memory"
    return None


def _unserved_option(option: str, value: object) -> str:
    """Only a word or a flag is quoted. A number may change with every call, and fill the report."""
    if isinstance(value, (str, bool)):
        return f"we do not serve `{option}={value!r}`"
    return f"we serve `{option}` only at its default"


def _without_sizes(message: str) -> str:
    """So that calls of ever-changing sizes share one note."""
    return re.sub(r"\b\d+\b", "N", message)


def _dtype(given: Named) -> torch.dtype:
    """What ``grid_sample`` and a weighted sum would give."""
    value = given["value"] if isinstance(given["value"], Tensor) else given["value"][0]
    autocast = torch_state.is_autocast_enabled(value.device.type)
    other = torch.float32 if autocast else given["attention_weights"].dtype
    return torch.promote_types(value.dtype, other)
