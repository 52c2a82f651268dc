"""Workarounds for old releases of torch.

Each names the first release that does not need it, so that it can go when the older ones do.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

import torch

if TYPE_CHECKING:
    from torch._C import DispatchKeySet
    from torch._ops import OpOverload

_Function = TypeVar("_Function", bound=Callable[..., object])
_FlopFormulas = dict[object, Callable[..., int]]  # By operator.

# torch.__version__ compares as a version, and not as a string.

# From 2.2, torch.compile can hold torchvision's operator and an exported program can be decomposed.
CAPTURES_WHOLE_GRAPHS = bool(torch.__version__ >= "2.2")
# From 2.5, an operator can have a rule for vmap. Before that, torch loops by itself, and warns.
HAS_VMAP_RULES = hasattr(torch.library, "register_vmap")
# From 2.6, Dynamo can ask about torch.func, and read a call's properties and an operator's tables.
DYNAMO_READS_OUR_CODE = bool(torch.__version__ >= "2.6")
# From 2.3, Dynamo looks torch's functions up by equality, and not by identity.
DYNAMO_COMPARES_FUNCTIONS = bool(torch.__version__ >= "2.3")
# From 2.4, one function tells whether autocast is on for any device.
_AUTOCAST_TAKES_DEVICE = hasattr(torch, "get_autocast_dtype")

# Before 2.3, there is only one of these questions, and it is private.
is_compiling: Callable[[], bool]
if hasattr(torch.compiler, "is_compiling"):
    is_compiling = torch.compiler.is_compiling
else:
    is_compiling = torch._utils.is_compiling
is_dynamo_tracing: Callable[[], bool] = getattr(torch.compiler, "is_dynamo_compiling", is_compiling)


def lost_features() -> list[str]:
    """A line for each thing that does not work with this release."""
    if CAPTURES_WHOLE_GRAPHS:
        return []
    return ["torch.compile breaks its graph at deform_conv2d, as it does without the patch"]


def reads_storage(function: _Function) -> _Function:
    """Marks a function that looks at a tensor's storage.

    Before 2.2 Dynamo must not trace one: its weak reference to the storage dangles, and Python
    crashes at exit.
    """
    if CAPTURES_WHOLE_GRAPHS:
        return function
    hidden: _Function = torch.compiler.disable(function)
    return hidden


def flop_formulas(counter: Mapping[str, Any]) -> _FlopFormulas:
    """The table of formulas among the globals of ``torch.utils.flop_counter``.

    Before 2.2 it has another name, and its formulas get shapes in place of tensors.
    """
    name = "flop_registry" if "flop_registry" in counter else "flop_mapping"
    formulas: _FlopFormulas = counter[name]
    return formulas


def redispatch(overload: OpOverload, keys: DispatchKeySet, arguments: Sequence[object]) -> Any:
    """Dispatches a call on these keys alone. Before 2.4, only a single key can be named."""
    if hasattr(overload, "redispatch"):
        return overload.redispatch(keys, *arguments)
    return overload._op_dk(keys.highestPriorityTypeId(), *arguments)


def constant_under_dynamo(function: _Function) -> _Function:
    """Makes Dynamo run the function as it traces, and take the result for a constant.

    Before 2.7 it stores that result in a global that has the name of the function's code. So the
    code gets another name, or the result would overwrite the function.
    """
    function.__code__ = function.__code__.replace(co_name=f"_deform_compat_{function.__name__}")
    marked: _Function = torch.compiler.assume_constant_result(function)
    return marked


@constant_under_dynamo
def _has_autocast(device_type: str) -> bool:
    """Before 2.10, Dynamo cannot trace this question."""
    return torch.amp.is_autocast_available(device_type)


def is_autocast_enabled(device_type: str) -> bool:
    if _AUTOCAST_TAKES_DEVICE:
        # torch raises for a device that has no autocast. The usual two are spared the question.
        if device_type in ("cpu", "cuda") or _has_autocast(device_type):
            return torch.is_autocast_enabled(device_type)
        return False
    # Before 2.4, each device has its own function.
    if device_type == "cpu":
        return torch.is_autocast_cpu_enabled()
    if device_type == "cuda":
        return torch.is_autocast_enabled()
    module = getattr(torch, device_type, None)
    is_enabled = getattr(module, "is_autocast_enabled", _never)
    return bool(is_enabled())


def _never() -> bool:
    return False


def is_export_flag_set(is_under_dynamo: bool) -> bool:
    """Before 2.7 there is no such flag. But outside Dynamo, only an export counts as compiling."""
    if hasattr(torch.compiler, "is_exporting"):
        return bool(torch.compiler.is_exporting())
    return not is_under_dynamo and bool(is_compiling())


def reduces_matmul(library: ModuleType) -> bool:
    """Whether a library in ``torch.backends`` may multiply float32 in a shorter type.

    Before 2.9, one setting serves all the libraries.
    """
    try:
        return library.matmul.fp32_precision not in ("none", "ieee")
    except (AttributeError, AssertionError):
        return torch.get_float32_matmul_precision() != "highest"


@functools.cache
def torchvision_ignores_streams() -> bool:
    """Before torchvision 0.29, its CUDA kernels always launch on the default stream."""
    import torchvision

    numbers = [int(digits) for digits in re.findall(r"\d+", torchvision.__version__)]
    return numbers < [0, 29]
