"""``deform_attention`` as the extensions ask for it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Proxy

from deform_compat.core.arguments import as_int, check_like, check_rank, check_tensors
from deform_compat.core.tensor_kinds import is_ordinary_eager
from deform_compat.core.torch_state import is_dynamo_tracing, is_recording, untraced
from deform_compat.dispatch.functions import attend, deform_attention
from deform_compat.dispatch.gradient_layout import laid_out, laid_out_like
from deform_compat.dispatch.path import gradients
from deform_compat.dispatch.request import cast, check_limits, make_request
from deform_compat.extensions.softmax import logit_gradient, softmax
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.attention.call import AttentionOptions, AttentionTensors, check_points
from deform_compat.operators.attention.levels import as_tensor
from deform_compat.operators.base import Gradients


class Levels(NamedTuple):
    """The feature maps that are sampled."""

    value: Tensor  # [batch, pixels of all levels, heads, channels]
    shapes: Tensor  # [levels, 2], as (height, width)
    starts: Tensor | None  # [levels], the pixel at which each level begins


class Samples(NamedTuple):
    locations: Tensor  # [batch, queries, heads, levels, points, 2]
    weights: Tensor  # [batch, queries, heads, levels, points]


class AttentionGradients(NamedTuple):
    """They are in the order in which the extensions return them."""

    value: Tensor
    locations: Tensor
    weights: Tensor


def forward(levels: Levels, samples: Samples, skips_nan: bool = True) -> Tensor:
    """``AttentionOptions`` describes ``skips_nan``."""
    # torch.fx knows no shapes, and records the public function.
    if isinstance(levels.value, Proxy):
        return deform_attention(levels.value, levels.shapes, samples.locations, samples.weights)
    value, shapes, locations, weights = _checked_tensors(levels, samples)
    return attend(value, shapes, locations, weights, points=None, skips_nan=skips_nan)


def backward(
    levels: Levels, samples: Samples, grad_output: Tensor, skips_nan: bool = True
) -> AttentionGradients:
    found = _gradients(_checked_tensors(levels, samples), grad_output, skips_nan)
    return AttentionGradients(
        value=laid_out_like(found["value"], levels.value, pixel_axes=1),
        locations=laid_out_like(found["locations"], samples.locations, pixel_axes=1),
        weights=laid_out_like(found["weights"], samples.weights, pixel_axes=1),
    )


def backward_into_buffers(
    levels: Levels, samples: Samples, grad_output: Tensor, buffers: AttentionGradients
) -> None:
    """As mmcv's kernel does, it adds to the value's buffer and overwrites the other two."""
    _check_are_tensors(levels, samples)
    check_like("grad_value", buffers.value, levels.value)
    check_like("grad_sampling_loc", buffers.locations, samples.locations)
    check_like("grad_attn_weight", buffers.weights, samples.weights)
    found = backward(levels, samples, grad_output)
    buffers.value.add_(found.value)
    buffers.locations.copy_(found.locations)
    buffers.weights.copy_(found.weights)
    for buffer, gradient in zip(buffers, found):
        _take_the_layout(buffer, gradient)


def packed_forward(levels: Levels, packed: Tensor, points: int) -> Tensor:
    """DCNv4's form. For each head, ``packed`` has all the (x, y) pairs and then the logits."""
    return forward(levels, _unpack(packed, points))


def packed_backward(
    levels: Levels, packed: Tensor, points: int, grad_output: Tensor
) -> list[Tensor]:
    """The gradients of the value and of ``packed``."""
    tensors = _checked_tensors(levels, _unpack(packed, points))
    found = _gradients(tensors, grad_output, skips_nan=True)
    grad_logits = logit_gradient(tensors.weights.flatten(3), found["weights"].flatten(3))
    grad_packed = torch.cat([found["locations"].flatten(3), grad_logits], dim=3)
    return [
        laid_out(found["value"], levels.value, pixel_axes=1),
        laid_out(grad_packed.to(packed.dtype), packed, pixel_axes=1),
    ]


def _gradients(tensors: AttentionTensors, grad_output: Tensor, skips_nan: bool) -> Gradients:
    request = make_request(ATTENTION, tensors, AttentionOptions(points=None, skips_nan=skips_nan))
    return gradients(request, grad_output, ("value", "locations", "weights"))


def _take_the_layout(buffer: Tensor, gradient: Tensor) -> None:
    """Moves the buffer's values into the gradient's memory, if ``laid_out`` has rearranged that.

    mmcv gives the buffer itself to autograd, so it is the buffer that needs the safe layout.
    """
    can_be_moved = not is_recording() and not buffer.requires_grad
    if can_be_moved and not gradient.is_contiguous():
        gradient.copy_(buffer)
        buffer.set_(gradient)  # type: ignore[call-overload]  # torch's stub lacks this form.


def _check_are_tensors(levels: Levels, samples: Samples) -> None:
    names = ("value", "sampling_locations", "attention_weights")
    check_tensors(names, (levels.value, samples.locations, samples.weights))


def _checked_tensors(levels: Levels, samples: Samples) -> AttentionTensors:
    _check_are_tensors(levels, samples)
    shapes = as_tensor(levels.shapes, levels.value)
    _check_starts(levels.starts, shapes)
    tensors = AttentionTensors(levels.value, shapes, samples.locations, samples.weights)
    check_limits(ATTENTION, tensors, AttentionOptions(points=None, skips_nan=True))
    # The dtypes may be mixed. detrex and DINO convert only some tensors, and so does autocast.
    return cast(ATTENTION, tensors, fast=True)


def _check_starts(starts: object, shapes: Tensor) -> None:
    """The operator works the starts out from the shapes, so it cannot honour any others."""
    if not isinstance(starts, Tensor) or not is_ordinary_eager((starts, shapes)):
        return
    if not starts.is_cpu or not shapes.is_cpu:
        return  # The comparison would wait for the accelerator.
    if shapes.shape[1:] != (2,):
        return  # Validation reports it.
    pixels = shapes.prod(dim=1)
    expected = (pixels.cumsum(0) - pixels).tolist()
    if starts.flatten().tolist()[: len(expected)] != expected:
        raise RuntimeError(
            f"level_start_index is {starts.tolist()}, expected {expected}: the levels must "
            f"follow one another in value"
        )


def _unpack(packed: Tensor, points: int) -> Samples:
    points = as_int("K", points, minimum=1)
    if not isinstance(packed, Proxy):  # torch.fx knows no shapes.
        _check_packed(packed, points)
    levels = packed.shape[3] // (3 * points)
    shape = (packed.shape[0], packed.shape[1], packed.shape[2], levels, points)
    coordinates = 2 * levels * points
    locations = packed[..., :coordinates]
    logits = packed[..., coordinates:]
    return Samples(locations.reshape((*shape, 2)), softmax(logits).reshape(shape))


def _check_packed(packed: Tensor, points: int) -> None:
    check_tensors(("sampling_loc_attn",), (packed,))
    check_rank("sampling_loc_attn", packed, "[batch, queries, heads, 3 * levels * points]")
    with untraced():
        if packed.shape[3] % (3 * points):
            raise RuntimeError(
                f"sampling_loc_attn has {packed.shape[3]} values for each head, expected 3 for "
                f"each of K = {points} points in each level"
            )
        if not is_dynamo_tracing():  # The operator in its graph checks.
            levels = packed.shape[3] // (3 * points)
            check_points((levels, points))
