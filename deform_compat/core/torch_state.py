"""Questions about torch's state and tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from deform_compat.core import old_torch, private
from deform_compat.core.device import device_named, device_of
from deform_compat.core.old_torch import constant_under_dynamo as constant_under_dynamo
from deform_compat.core.old_torch import is_autocast_enabled as is_autocast_enabled
from deform_compat.core.old_torch import is_compiling as is_compiling
from deform_compat.core.old_torch import is_dynamo_tracing as is_dynamo_tracing

_TORCH: Any = torch
_ORDINARY_TYPES = (Tensor, torch.nn.Parameter)
_CAPTURING_MODES = {"ProxyTorchDispatchMode", "FakeTensorMode", "FunctionalTensorMode"}
_PRE_DISPATCH = private.parse_key("PreDispatch")
_PYTHON, _BATCHED = private.parse_key("Python"), private.parse_key("Batched")
_FUNCTIONALIZE = private.parse_key("Functionalize")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Value = TypeVar("_Value")

is_tracing = _TORCH.jit.is_tracing
# After a graph break, torch.compile would otherwise trace the back ends themselves.
hidden_from_dynamo: Callable[[_Function], _Function] = _TORCH.compiler.disable


@constant_under_dynamo
def is_exporting() -> bool:
    """Whether the graph being captured is one to be saved and run without this package.

    Dynamo would take ``torch.compiler.is_exporting`` for a yes in a compile too.
    """
    dynamo = sys.modules.get("torch._dynamo.symbolic_convert")
    translator = getattr(getattr(dynamo, "tls", None), "current_tx", None)
    is_strict = getattr(translator, "export", False)
    if is_tracing() or is_strict or old_torch.is_export_flag_set(bool(translator)):
        return True
    return not (translator or is_compiling()) and "ProxyTorchDispatchMode" in _modes()  # make_fx


def _modes() -> set[str]:
    if private.is_key_included(_PRE_DISPATCH):
        return _CAPTURING_MODES
    depth = private.count_modes()
    return {type(private.mode_at(level)).__name__ for level in range(depth)}


def is_capturing() -> bool:
    """Whether calls go into a graph. A mode that only watches them does not count."""
    return is_recording() and bool(is_compiling() or is_tracing() or _modes() & _CAPTURING_MODES)


def example_sizes(sizes: Iterable[Any]) -> list[Any] | None:
    """Symbolic sizes as they are in the example at hand, which pins none. None if that is unknown.

    Dynamo cannot tell, and gets the symbols. Comparing those adds guards.
    """
    if is_dynamo_tracing():
        return list(sizes)
    known = [size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes]
    return None if None in known else known


def is_recording() -> bool:
    """Whether anything is capturing or transforming calls."""
    return bool(
        is_compiling()
        or private.count_modes()
        or private.tracing_state()
        or private.are_transforms_active()
        or private.is_key_included(_PRE_DISPATCH)
    )


def is_ordinary_eager(tensors: Iterable[Tensor | None]) -> bool:
    """Whether the tensors are ordinary memory and nothing is recording calls."""
    return not is_recording() and all(tensor is None or is_ordinary(tensor) for tensor in tensors)


def is_ordinary(tensor: Tensor) -> bool:
    """The dispatcher must deal with the others before a kernel can read them."""
    return type(tensor) in _ORDINARY_TYPES and not (
        tensor.is_meta
        or tensor.is_neg()
        or tensor._is_zerotensor()
        or (private.is_wrapped(tensor) and not device_of(tensor).is_lazy)
    )


@old_torch.reads_storage
def traits(t: Any) -> tuple[Any, ...] | None:
    """All that validation and ``is_ordinary`` look at. It raises for some that are not plain."""
    if type(t) not in _ORDINARY_TYPES:
        return t if t is None else (type(t),)
    device = None if t.is_cpu else t.device
    if device and device_of(t).is_lazy:  # a question about its memory may crash the process
        return t.shape, t.dtype, device
    size, is_null = t.untyped_storage().nbytes(), not t.data_ptr()
    return t.shape, t.dtype, device, t.is_neg(), size, is_null, t.storage_offset(), t.stride()


@old_torch.reads_storage
def missing_bytes(tensor: Tensor) -> int:
    """How far a tensor reaches past its storage, as it does once FSDP or an offloader frees it."""
    if not tensor.is_cpu and (tensor.is_meta or device_of(tensor).is_lazy):
        return 0
    while private.is_wrapped(tensor):
        tensor = private.unwrapped(tensor)
    if type(tensor) not in _ORDINARY_TYPES and private.keys_of(tensor).has(_PYTHON):
        return 0  # a wrapper, whose contents are checked when they come to the operator
    if tensor.is_contiguous():
        length = tensor.numel()
    else:
        reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
        length = tensor.numel() and reach + 1
    if not length or tensor._is_zerotensor():
        return 0
    needed = (int(tensor.storage_offset()) + length) * tensor.element_size()
    try:
        return max(needed - tensor.untyped_storage().nbytes(), 0)
    except NotImplementedError:  # batched, or on a device that hides its memory
        return 0


def is_batched(tensor: Tensor) -> bool:
    """Whether it is a gradient under ``vmap`` or ``is_grads_batched``."""
    legacy = private.keys_of(tensor).has(_BATCHED)
    return bool(legacy or (private.is_wrapped(tensor) and not device_of(tensor).is_lazy))


def materialised(tensor: Tensor) -> Tensor:
    """Below the dispatcher: without its subclass, or the laziness that a kernel cannot read."""
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return (tensor if type(tensor) in _ORDINARY_TYPES else tensor.as_subclass(Tensor)).resolve_neg()


def needs_decomposition(tensors: Sequence[Any]) -> bool:
    """Whether ``torch.func`` or forward mode differentiates this call, or its device needs it."""
    first, *_ = tensors
    if first is not None and not first.is_cpu and _device_needs_decomposition(first):
        return True
    if is_dynamo_tracing():
        transforms = old_torch.DYNAMO_READS_OUR_CODE and private.are_transforms_active()
        return bool(transforms or forward_ad._current_level >= 0)
    if private.are_transforms_active() and _is_differentiating():
        return True
    return forward_ad._current_level >= 0 and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in tensors
    )


def _device_needs_decomposition(tensor: Tensor) -> bool:
    if is_recording():
        return _decomposes_under_modes(tensor.device.type)
    wraps = device_of(tensor).wraps_tensors
    return wraps and (torch.is_inference_mode_enabled() or is_unwrapped(tensor))


@constant_under_dynamo
def _decomposes_under_modes(device_type: str) -> bool:
    return device_named(device_type).decomposes_under_modes


def viewable(value: _Value) -> _Value:
    """Inside ``inference_mode``, a lazy device cannot view a tensor that was made outside it.

    Such a tensor gets a copy, which there is only a node of a graph. Anything else is left alone.
    """
    if not isinstance(value, Tensor) or value.is_cpu or is_compiling():
        return value
    if not torch.is_inference_mode_enabled() or device_of(value).views_in_inference_mode:
        return value
    return value if value.is_inference() else value.clone()  # type: ignore[return-value]


def is_unwrapped(tensor: Tensor) -> bool:
    """Whether a write into a view of it would be lost, as inside a kernel on a lazy device."""
    wraps = not tensor.is_cpu and device_of(tensor).wraps_tensors
    return wraps and not private.keys_of(tensor).has(_FUNCTIONALIZE)


def _is_differentiating() -> bool:
    """Walks the stack of transforms from the top, which is all that old versions can show."""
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
    """The values inside ``torch.func``'s wrappers: under ``vmap``, those of the first entry."""
    if not private.is_wrapped(tensor):
        return tensor.detach()
    inner = untransformed(private.unwrapped(tensor))
    axis = private.batch_axis(tensor)
    return inner if axis < 0 else inner.select(axis, 0)


def traceable_autocast_off(device_type: str) -> AbstractContextManager[Any]:
    if is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return nullcontext()


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator and several devices raise a bare RuntimeError."""
    said = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return said or isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError))


def has_saved_tensor_hooks() -> bool:
    """Whether checkpointing or offloading will take over what autograd saves."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def untraced() -> AbstractContextManager[None]:
    """Under ``torch.jit.trace`` sizes are tensors, and every comparison of them warns."""
    return _tracing_suspended() if not is_compiling() and is_tracing() else nullcontext()


def trace_as(tensor: Tensor, source: Tensor) -> None:
    """From here on, ``torch.jit.trace`` takes ``tensor`` for ``source``."""
    if not is_compiling() and is_tracing():
        private.set_traced_value(tensor, private.traced_value(source))


@contextmanager
def _tracing_suspended() -> Iterator[None]:
    state = private.tracing_state()
    private.set_tracing_state(None)
    try:
        yield
    finally:
        private.set_tracing_state(state)


@contextmanager
def private_autograd() -> Iterator[None]:
    """Autograd for our own graphs, even inside a kernel, ``inference_mode`` or a checkpoint."""
    with torch.inference_mode(False), torch.enable_grad(), private.autocast_off():
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            yield
