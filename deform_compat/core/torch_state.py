"""Who is watching calls, and what code that runs while a graph is captured must know.

Three words tell how closely calls are watched. Each case is a part of the one before:

    recording   anything watches or transforms calls: a compiler, a tracer, a mode or torch.func
    capturing   the calls go into a graph
    exporting   that graph is to be saved, and run without this package

``is_recording`` runs on every call, where even one more Python call adds to the overhead. Dynamo
traces much of this file, so it must suit the oldest torch that we take.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor

from deform_compat.core import old_torch, private
from deform_compat.core.old_torch import constant_under_dynamo as constant_under_dynamo
from deform_compat.core.old_torch import is_autocast_enabled as is_autocast_enabled
from deform_compat.core.old_torch import is_compiling as is_compiling
from deform_compat.core.old_torch import is_dynamo_tracing as is_dynamo_tracing

_Function = TypeVar("_Function", bound=Callable[..., object])


_PRE_DISPATCH = private.parse_key("PreDispatch")
_MAKE_FX_MODE = "ProxyTorchDispatchMode"
# These are names, since the classes are private and old releases lack some of them.
_CAPTURING_MODES = {_MAKE_FX_MODE, "FakeTensorMode", "FunctionalTensorMode"}

is_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]
# A decorator. After a graph break, torch.compile would otherwise trace the back ends themselves.
hidden_from_dynamo: Callable[[_Function], _Function] = torch.compiler.disable


def is_recording() -> bool:
    """Whether anything is watching, capturing or transforming calls."""
    return bool(
        is_compiling()
        or private.count_modes()
        or private.tracing_state()
        or private.are_transforms_active()
        or private.is_key_included(_PRE_DISPATCH)
    )


def is_capturing() -> bool:
    """Whether calls go into a graph. A mode that only watches them does not count."""
    if not is_recording():
        return False
    if is_compiling() or is_tracing():
        return True
    return not _CAPTURING_MODES.isdisjoint(_active_modes())


@constant_under_dynamo
def is_exporting() -> bool:
    """Whether the graph being captured is one to be saved and run without this package.

    ``torch.compiler.is_exporting`` will not do, since Dynamo takes it for True in a compile too.
    """
    # Dynamo has a translator only while it traces. A strict export sets that one's ``export``.
    dynamo = sys.modules.get("torch._dynamo.symbolic_convert")
    thread_state = getattr(dynamo, "tls", None)
    translator = getattr(thread_state, "current_tx", None)
    is_under_dynamo = translator is not None
    is_strict_export = getattr(translator, "export", False)
    if is_tracing() or is_strict_export or old_torch.is_export_flag_set(is_under_dynamo):
        return True
    if is_under_dynamo or is_compiling():
        return False
    return _MAKE_FX_MODE in _active_modes()


def _active_modes() -> set[str]:
    """The names of the dispatch modes' classes."""
    if private.is_key_included(_PRE_DISPATCH):
        return _CAPTURING_MODES  # Only a capture uses that key, and its modes are not on the stack.
    return {type(private.mode_at(level)).__name__ for level in range(private.count_modes())}


# Code that runs while a graph is captured.


def example_sizes(sizes: Iterable[int]) -> list[int] | None:
    """The values that symbolic sizes have in the example at hand, or None if one has no value.

    To compare these values does not fix the sizes in the graph. Dynamo cannot read them, so under
    Dynamo the result has the symbols themselves, and a comparison adds a guard.
    """
    if is_dynamo_tracing():
        return list(sizes)
    values = []
    for size in sizes:
        value = size.node.hint if isinstance(size, torch.SymInt) else size
        if value is None:
            return None
        values.append(value)
    return values


def untraced() -> AbstractContextManager[None]:
    """Pauses ``torch.jit.trace``, under which sizes are tensors and each comparison warns."""
    if not is_compiling() and is_tracing():
        return _tracing_suspended()
    return nullcontext()


@contextmanager
def _tracing_suspended() -> Iterator[None]:
    state = private.tracing_state()
    private.set_tracing_state(None)
    try:
        yield
    finally:
        private.set_tracing_state(state)


def overwrite(buffer: Tensor, result: Tensor) -> None:
    """Copies a result into a buffer, which ``torch.jit.trace`` takes for the result from then on.

    ONNX cannot express the copy, and a trace would hold the buffer's shape as a constant.
    """
    if is_dynamo_tracing():
        # ``copy_`` returns the buffer, and Dynamo in torch 2.11 then gives it a gradient of zeros.
        buffer[...] = result
        return
    with untraced():
        buffer.copy_(result)
    if not is_compiling() and is_tracing():
        private.set_traced_value(buffer, private.traced_value(result))


def traceable_autocast_off(device_type: str) -> AbstractContextManager[object]:
    """Turns autocast off in a way that a graph can record, unlike ``private.autocast_off``."""
    if is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return nullcontext()
