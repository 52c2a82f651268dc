"""Questions about torch's state. Most need private interfaces, so they are all asked here."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

_TORCH: Any = torch
_C = _TORCH._C
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_DIFFERENTIATING = (_C._functorch.TransformType.Grad, _C._functorch.TransformType.Jvp)
_PRE_DISPATCH = _C.DispatchKey.PreDispatch
_AUTOCAST_TAKES_DEVICE = hasattr(torch, "get_autocast_dtype")
_DYNAMO_SEES_TRANSFORMS = bool(_TORCH.__version__ >= "2.6")
_Function = TypeVar("_Function", bound=Callable[..., Any])

is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
_is_dynamo_compiling = getattr(torch.compiler, "is_dynamo_compiling", is_compiling)
is_tracing = _TORCH.jit.is_tracing


def lost_features() -> list[str]:
    """What does not work on this torch, one line each."""
    if _TORCH.__version__ >= "2.2":
        return []
    return ["torch.compile breaks its graph at deform_conv2d, as it does without the patch"]


def constant_under_dynamo(function: _Function) -> _Function:
    """``torch.compile`` calls it while tracing, and keeps the result."""
    # Old versions store that result in a global of this name, which must not be the function's.
    function.__code__ = function.__code__.replace(co_name=f"_deform_compat_{function.__name__}")
    marked: _Function = _TORCH.compiler.assume_constant_result(function)
    return marked


@constant_under_dynamo
def is_exporting() -> bool:
    """Whether the graph being captured is one to be saved and run without this package.

    ``torch.compiler.is_exporting`` is missing before 2.7, and later says yes to a compile too.
    """
    dynamo = sys.modules.get("torch._dynamo.symbolic_convert")
    translator = getattr(getattr(dynamo, "tls", None), "current_tx", None)
    if is_tracing() or getattr(translator, "export", False):
        return True
    # Before that flag, only an export set the one behind is_compiling().
    return bool(getattr(torch.compiler, "_is_exporting_flag", not translator and is_compiling()))


def hidden_from_dynamo(function: _Function) -> _Function:
    """After a graph break, ``torch.compile`` would otherwise trace the back ends themselves."""
    hidden: _Function = _TORCH.compiler.disable(function)
    return hidden


def is_recording() -> bool:
    """Whether anything is capturing or transforming calls."""
    return bool(
        is_compiling()
        or _C._len_torch_dispatch_stack()
        or _C._is_tracing()
        or _C._are_functorch_transforms_active()
        or _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def is_plain_eager(tensors: Iterable[Tensor | None]) -> bool:
    """Whether the tensors are ordinary memory and nothing is recording calls."""
    return not is_recording() and all(tensor is None or is_plain(tensor) for tensor in tensors)


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN_TYPES and not (tensor.is_meta or tensor.is_neg())


def device_type(tensor: Tensor) -> str:
    """``tensor.device.type``, which is slow enough to matter in a tiny call on a CPU."""
    return "cpu" if tensor.is_cpu else tensor.device.type


def is_capturing_stream() -> bool:
    """Whether a CUDA or NPU graph is being recorded, which a copy to the host would break."""
    return any(
        hasattr(module, "is_current_stream_capturing")
        and module.is_initialized()
        and module.is_current_stream_capturing()
        for module in (_TORCH.cuda, getattr(_TORCH, "npu", _TORCH))
    )


def is_batched(tensor: Tensor) -> bool:
    """Whether it is a gradient under ``vmap`` or ``is_grads_batched``."""
    legacy = _C._dispatch_keys(tensor).has(_parse_key("Batched"))
    return bool(legacy or _C._functorch.is_functorch_wrapped_tensor(tensor))


def materialised(grad: Tensor) -> Tensor:
    """Autograd may hand over lazily negated or storage-free zero gradients."""
    if grad._is_zerotensor():
        return torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
    return grad.resolve_neg()


def needs_differentiable_form(tensors: Iterable[Tensor | None]) -> bool:
    """Whether ``torch.func`` or forward-mode autograd is differentiating this call."""
    if _is_dynamo_compiling():
        transforms = _DYNAMO_SEES_TRANSFORMS and _C._are_functorch_transforms_active()
        return bool(transforms or forward_ad._current_level >= 0)
    if _C._are_functorch_transforms_active() and _is_differentiating():
        return True
    return forward_ad._current_level >= 0 and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in tensors
    )


def _is_differentiating() -> bool:
    """Walks the stack of transforms from the top, which is all that old versions can show."""
    top = _C._functorch.peek_interpreter_stack()
    if top is None:
        return False
    if top.key() in _DIFFERENTIATING:
        return True
    layer = _C._functorch.pop_dynamic_layer_stack()
    try:
        return _is_differentiating()
    finally:
        _C._functorch.push_dynamic_layer_stack(layer)


@contextmanager
def transforms_suspended() -> Iterator[None]:
    """Steps outside ``torch.func``, and outside modes such as ``with torch.device(...)``."""
    layers = []
    try:
        while _C._functorch.peek_interpreter_stack() is not None:
            layers.append(_C._functorch.pop_dynamic_layer_stack())
        with _C.DisableTorchFunction():
            yield
    finally:
        for layer in reversed(layers):
            _C._functorch.push_dynamic_layer_stack(layer)


def untransformed(tensor: Tensor) -> Tensor:
    """The values inside ``torch.func``'s wrappers: under ``vmap``, those of the first entry."""
    if not _C._functorch.is_functorch_wrapped_tensor(tensor):
        return tensor.detach()
    inner = untransformed(_C._functorch.get_unwrapped(tensor))
    axis = _C._functorch.maybe_get_bdim(tensor)
    return inner if axis < 0 else inner.select(axis, 0)


def is_autocast_enabled(device_type: str) -> bool:
    if _AUTOCAST_TAKES_DEVICE and device_type in ("cpu", "cuda"):
        return torch.is_autocast_enabled(device_type)
    if _AUTOCAST_TAKES_DEVICE:
        available = torch.amp.is_autocast_available(device_type)
        return available and torch.is_autocast_enabled(device_type)
    if device_type == "cpu":
        return torch.is_autocast_cpu_enabled()
    if device_type == "cuda":
        return torch.is_autocast_enabled()
    return bool(getattr(getattr(torch, device_type, None), "is_autocast_enabled", bool)())


def autocast_off() -> AbstractContextManager[Any]:
    """For eager code, on every device at once. Graph capture needs ``torch.autocast``."""
    guard: AbstractContextManager[Any] = _C._DisableAutocast()
    return guard


def allows_reduced_matmul(device_type: str) -> bool:
    """Whether torch may compute a float32 matrix product in TF32, HF32 or bfloat16."""
    if device_type == "npu":
        matmul = getattr(getattr(torch, "npu", None), "matmul", None)
        return bool(getattr(matmul, "allow_hf32", False))
    library: Any = torch.backends.cuda if device_type == "cuda" else torch.backends.mkldnn
    try:
        return library.matmul.fp32_precision not in ("none", "ieee")
    except (AttributeError, AssertionError):  # before torch 2.9
        return torch.get_float32_matmul_precision() != "highest"


@contextmanager
def tracing_suspended() -> Iterator[None]:
    """Under ``torch.jit.trace`` sizes are tensors, and every comparison of them warns."""
    state = _C._get_tracing_state()
    _C._set_tracing_state(None)
    try:
        yield
    finally:
        _C._set_tracing_state(state)


@contextmanager
def private_autograd() -> Iterator[None]:
    """Autograd for our own graphs, even inside a kernel, ``inference_mode`` or a checkpoint."""
    with torch.inference_mode(False), torch.enable_grad(), autocast_off():
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            yield


def dispatch_key(device_type: str) -> str:
    if device_type == "cpu":
        return "CPU"
    if hasattr(_C, "_dispatch_key_for_device"):
        return str(_C._dispatch_key_for_device(device_type))
    if device_type == _C._get_privateuse1_backend_name():
        return "PrivateUse1"
    return device_type.title() if device_type in ("lazy", "meta") else device_type.upper()


def has_registered_kernel(operator: str, key: str) -> bool:
    """Fallbacks do not count."""
    try:
        return bool(_C._dispatch_has_kernel_for_dispatch_key(operator, key))
    except RuntimeError:  # the operator is not defined, or this torch lacks the key
        return False


def call_kernel(overload: Any, key: str, arguments: tuple[Any, ...]) -> Any:
    if not _C._has_torch_function(arguments):
        return overload._op_dk(_parse_key(key), *arguments)
    # A function mode, such as `with torch.device(...)`, would dispatch the call from the top.
    with _C.DisableTorchFunction():
        return overload._op_dk(_parse_key(key), *arguments)


@functools.cache
def _parse_key(key: str) -> Any:
    return _C._dispatch_key_parse(key)
