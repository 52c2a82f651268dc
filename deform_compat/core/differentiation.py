"""Who is differentiating a call: autograd, its forward mode, or ``torch.func``.

``needs_decomposition`` runs on every call, and Dynamo traces it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd import forward_ad

from deform_compat.core import old_torch, private
from deform_compat.core.device import device_named, device_of
from deform_compat.core.tensor_kinds import is_unwrapped
from deform_compat.core.torch_state import constant_under_dynamo, is_dynamo_tracing, is_recording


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
def own_autograd() -> Iterator[None]:
    """Autograd for our own graphs, even inside a kernel, ``inference_mode`` or a checkpoint."""
    with torch.inference_mode(False), torch.enable_grad(), private.autocast_off():
        # These hooks change nothing, but they keep a checkpoint's hooks from seeing our tensors.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            yield
