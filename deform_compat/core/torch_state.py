"""Questions about torch's state and tensors, and contexts that change that state for a while.

Three words tell how closely calls are watched. Each case is a part of the one before:

    recording   anything watches or transforms calls: a compiler, a tracer, a mode or torch.func
    capturing   the calls go into a graph
    exporting   that graph is to be saved, and run without this package

``is_recording``, ``traits`` and ``needs_decomposition`` run on every call, where even one more
Python call is felt. Dynamo traces much of this file, so it must suit the oldest torch that we take.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from deform_compat.core import old_torch, private
from deform_compat.core.device import device_named, device_of
from deform_compat.core.old_torch import constant_under_dynamo as constant_under_dynamo
from deform_compat.core.old_torch import is_autocast_enabled as is_autocast_enabled
from deform_compat.core.old_torch import is_compiling as is_compiling
from deform_compat.core.old_torch import is_dynamo_tracing as is_dynamo_tracing

_Function = TypeVar("_Function", bound=Callable[..., object])
_Value = TypeVar("_Value")


# Who is watching calls.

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


def trace_as(tensor: Tensor, source: Tensor) -> None:
    """From here on, ``torch.jit.trace`` takes ``tensor`` for ``source``."""
    if not is_compiling() and is_tracing():
        private.set_traced_value(tensor, private.traced_value(source))


def traceable_autocast_off(device_type: str) -> AbstractContextManager[object]:
    """Turns autocast off in a way that a graph can record, unlike ``private.autocast_off``."""
    if is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return nullcontext()


# What kind of tensor is at hand. A lazy device's own tensors look like torch.func's wrappers.

_ORDINARY_TYPES = (Tensor, torch.nn.Parameter)
_PYTHON = private.parse_key("Python")
_LEGACY_BATCHED = private.parse_key("Batched")
_FUNCTIONALIZE = private.parse_key("Functionalize")


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a kernel can read its memory. The dispatcher must first deal with other tensors."""
    if type(tensor) not in _ORDINARY_TYPES:
        return False
    if tensor.is_meta or tensor.is_neg() or tensor._is_zerotensor():
        return False
    return not private.is_wrapped(tensor) or device_of(tensor).is_lazy


def is_ordinary_eager(tensors: Iterable[Tensor | None]) -> bool:
    """Whether the tensors are ordinary memory and nothing is recording calls."""
    return not is_recording() and all(tensor is None or is_ordinary(tensor) for tensor in tensors)


@old_torch.reads_storage
def traits(tensor: Tensor | None) -> Hashable:
    """A key with all that validation and ``is_ordinary`` look at in one argument.

    The argument is not validated yet. For a tensor with no storage, this raises RuntimeError.
    """
    if tensor is None:
        return None
    if type(tensor) not in _ORDINARY_TYPES:
        return (type(tensor),)
    device = None if tensor.is_cpu else tensor.device  # ``device`` is slow to read.
    if device is not None and device_of(tensor).is_lazy:
        return tensor.shape, tensor.dtype, device  # To ask about its memory may crash the process.
    storage_bytes = tensor.untyped_storage().nbytes()
    has_no_memory = not tensor.data_ptr()
    return (
        tensor.shape,
        tensor.dtype,
        device,
        tensor.is_neg(),
        storage_bytes,
        has_no_memory,
        tensor.storage_offset(),
        tensor.stride(),
    )


@old_torch.reads_storage
def missing_bytes(tensor: Tensor) -> int:
    """How far a tensor reaches past its storage, as after FSDP or an offloader frees that."""
    if not tensor.is_cpu and (tensor.is_meta or device_of(tensor).is_lazy):
        return 0
    while private.is_wrapped(tensor):
        tensor = private.unwrapped(tensor)
    if type(tensor) not in _ORDINARY_TYPES and private.keys_of(tensor).has(_PYTHON):
        return 0  # It is a wrapper, whose contents are checked when they come to the operator.
    if tensor.numel() == 0 or tensor._is_zerotensor():
        return 0
    if tensor.is_contiguous():
        extent = tensor.numel()
    else:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        extent = last + 1
    needed = (int(tensor.storage_offset()) + extent) * tensor.element_size()
    try:
        return max(needed - tensor.untyped_storage().nbytes(), 0)
    except NotImplementedError:  # It is batched, or on a device that hides its memory.
        return 0


def is_batched(tensor: Tensor) -> bool:
    """Whether it is a gradient under ``vmap`` or ``is_grads_batched``."""
    if private.keys_of(tensor).has(_LEGACY_BATCHED):
        return True
    return private.is_wrapped(tensor) and not device_of(tensor).is_lazy


def is_unwrapped(tensor: Tensor) -> bool:
    """Whether it is the inside of a lazy device's wrapper, as a dispatcher kernel gets it.

    A write into a view of such a tensor is lost.
    """
    if tensor.is_cpu or not device_of(tensor).wraps_tensors:
        return False
    return not private.keys_of(tensor).has(_FUNCTIONALIZE)


def materialised(tensor: Tensor) -> Tensor:
    """For a dispatcher kernel: the tensor with no subclass, and with its values in its memory."""
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if type(tensor) not in _ORDINARY_TYPES:
        tensor = tensor.as_subclass(Tensor)
    return tensor.resolve_neg()


def viewable(value: _Value) -> _Value:
    """Inside ``inference_mode``, a lazy device cannot view a tensor that was made outside it.

    Such a tensor gets a copy, which there is only a node of a graph. Anything else is left alone.
    """
    if not isinstance(value, Tensor) or value.is_cpu or is_compiling():
        return value
    if not torch.is_inference_mode_enabled() or device_of(value).views_in_inference_mode:
        return value
    if value.is_inference():
        return value
    return value.clone()  # type: ignore[return-value]  # mypy cannot tell that _Value is Tensor.


# Autograd and torch.func.


def needs_decomposition(tensors: Sequence[Tensor | None]) -> bool:
    """Whether ``torch.func`` or forward mode differentiates this call, or its device needs it."""
    input = tensors[0]
    if input is not None and not input.is_cpu and _device_needs_decomposition(input):
        return True
    in_forward_mode = forward_ad._current_level >= 0
    if is_dynamo_tracing():
        # Dynamo cannot tell which transforms are active, or which tensors have a tangent.
        if old_torch.DYNAMO_READS_OUR_CODE and private.are_transforms_active():
            return True
        return in_forward_mode
    if private.are_transforms_active() and _is_differentiating():
        return True
    if not in_forward_mode:
        return False
    return any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in tensors
    )


def _device_needs_decomposition(tensor: Tensor) -> bool:
    if is_recording():
        return _decomposes_under_modes(tensor.device.type)
    if not device_of(tensor).wraps_tensors:
        return False
    # Our back ends need views, which do not work on such a device in these two cases.
    return torch.is_inference_mode_enabled() or is_unwrapped(tensor)


@constant_under_dynamo
def _decomposes_under_modes(device_type: str) -> bool:
    return device_named(device_type).decomposes_under_modes


def _is_differentiating() -> bool:
    """Whether any of ``torch.func``'s active transforms takes a derivative.

    Old releases show only the top of the stack. So this takes each transform off, and puts it back.
    """
    top = private.top_transform()
    if top is None:
        return False
    if top.key().name in ("Grad", "Jvp"):
        return True
    layer = private.pop_transform()
    try:
        return _is_differentiating()
    finally:
        private.push_transform(layer)


@contextmanager
def transforms_suspended() -> Iterator[None]:
    """Steps outside ``torch.func``, and outside modes such as ``with torch.device(...)``."""
    layers = []
    try:
        while private.top_transform() is not None:
            layers.append(private.pop_transform())
        with private.function_modes_off():
            yield
    finally:
        for layer in reversed(layers):
            private.push_transform(layer)


def untransformed(tensor: Tensor) -> Tensor:
    """The values inside ``torch.func``'s wrappers. Under ``vmap``, they are the first entry's."""
    if not private.is_wrapped(tensor):
        return tensor.detach()
    inner = untransformed(private.unwrapped(tensor))
    axis = private.batch_axis(tensor)
    return inner if axis < 0 else inner.select(axis, 0)


def has_saved_tensor_hooks() -> bool:
    """Whether checkpointing or offloading will take over what autograd saves."""
    try:
        # The only public way to ask is that torch refuses to disable hooks that are in force.
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


@contextmanager
def private_autograd() -> Iterator[None]:
    """Autograd for our own graphs, even inside a kernel, ``inference_mode`` or a checkpoint."""
    with torch.inference_mode(False), torch.enable_grad(), private.autocast_off():
        # These hooks change nothing, but they keep a checkpoint's hooks from seeing our tensors.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            yield


# Errors.


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator and several devices raise a bare RuntimeError, so the text must tell."""
    if isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)):
        return True
    message = str(error)
    return "out of memory" in message or "can't allocate memory" in message
