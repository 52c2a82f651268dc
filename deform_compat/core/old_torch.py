"""Workarounds for old releases of torch. Each names the first release that does not need it."""

import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_TORCH: Any = torch
_Function = TypeVar("_Function", bound=Callable[..., Any])

# 2.2: torch.compile can hold torchvision's operator, and an exported program can be decomposed.
CAPTURES_WHOLE_GRAPHS = bool(_TORCH.__version__ >= "2.2")
# 2.5: an operator can have a rule for vmap. Before, torch loops by itself, and warns.
HAS_VMAP_RULES = hasattr(torch.library, "register_vmap")
# 2.6: Dynamo can ask about torch.func, and read a call's properties and an operator's tables.
DYNAMO_READS_OUR_CODE = bool(_TORCH.__version__ >= "2.6")
_AUTOCAST_TAKES_DEVICE = hasattr(torch, "get_autocast_dtype")

# 2.3.
is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
is_dynamo_tracing = getattr(torch.compiler, "is_dynamo_compiling", is_compiling)


def lost_features() -> list[str]:
    """One line each."""
    lost = "torch.compile breaks its graph at deform_conv2d, as it does without the patch"
    return [] if CAPTURES_WHOLE_GRAPHS else [lost]


def reads_storage(function: _Function) -> _Function:
    """2.2: Dynamo's weak reference to a storage dangles, and Python crashes at exit."""
    return function if CAPTURES_WHOLE_GRAPHS else _TORCH.compiler.disable(function)  # type: ignore[no-any-return]


def flop_formulas(counter: dict[str, Any]) -> Any:
    """2.2: they have another name, and get shapes in place of tensors."""
    return counter.get("flop_registry") or counter["flop_mapping"]


def redispatch(overload: Any, keys: Any, arguments: tuple[Any, ...]) -> Any:
    """2.4."""
    if hasattr(overload, "redispatch"):
        return overload.redispatch(keys, *arguments)
    return overload._op_dk(keys.highestPriorityTypeId(), *arguments)


def constant_under_dynamo(function: _Function) -> _Function:
    """2.7: Dynamo stores the result in a global of this name, which must not be the function's."""
    function.__code__ = function.__code__.replace(co_name=f"_deform_compat_{function.__name__}")
    marked: _Function = _TORCH.compiler.assume_constant_result(function)
    return marked


@constant_under_dynamo
def _has_autocast(device_type: str) -> bool:
    """2.10: Dynamo cannot ask this."""
    return torch.amp.is_autocast_available(device_type)


def is_autocast_enabled(device_type: str) -> bool:
    """2.4: each device has its own function."""
    if _AUTOCAST_TAKES_DEVICE:
        available = device_type in ("cpu", "cuda") or _has_autocast(device_type)
        return available and torch.is_autocast_enabled(device_type)
    if device_type == "cpu":
        return torch.is_autocast_cpu_enabled()
    if device_type == "cuda":
        return torch.is_autocast_enabled()
    return bool(getattr(getattr(torch, device_type, None), "is_autocast_enabled", bool)())


def is_export_flag_set(is_under_dynamo: bool) -> bool:
    """2.7: there is no such flag, and only an export sets the one behind ``is_compiling``."""
    if hasattr(torch.compiler, "is_exporting"):
        return bool(torch.compiler.is_exporting())
    return not is_under_dynamo and bool(is_compiling())


def reduces_matmul(library: Any) -> bool:
    """2.9: one setting serves every library in ``torch.backends``."""
    try:
        return library.matmul.fp32_precision not in ("none", "ieee")
    except (AttributeError, AssertionError):
        return torch.get_float32_matmul_precision() != "highest"


@functools.cache
def torchvision_ignores_streams() -> bool:
    """torchvision 0.29."""
    import torchvision

    return tuple(map(int, re.findall(r"\d+", torchvision.__version__)[:2])) < (0, 29)
