"""``deform_attention`` as the extensions ask for it. DCNv4 packs the locations with logits."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from deform_compat.core.arguments import as_int, check_like, check_rank, check_tensors
from deform_compat.core.torch_state import (
    is_dynamo_tracing,
    is_ordinary_eager,
    is_recording,
    untraced,
)
from deform_compat.dispatch.functions import attend, deform_attention
from deform_compat.dispatch.gradient_layout import laid_out
from deform_compat.dispatch.path import gradients
from deform_compat.dispatch.request import cast, check_limits, make_request
from deform_compat.extensions.adapters import Named, Row
from deform_compat.extensions.softmax import logit_gradient, softmax
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.attention.call import AttentionOptions, AttentionTensors, check_points
from deform_compat.operators.attention.levels import as_tensor

LEVELS = "value value_spatial_shapes value_level_start_index"
_DIFFERENTIABLE = ("value", "locations", "weights")
_GIVEN = ("value", "sampling_locations", "attention_weights")
_BUFFERS = ("grad_value", "grad_sampling_loc", "grad_attn_weight")


def forward(given: Named, skips_nan: bool = True) -> Tensor:
    value, shapes, locations, weights = _read(given)
    if isinstance(given["value"], Proxy):  # a graph holds the public function
        return deform_attention(value, shapes, locations, weights)
    return attend(value, shapes, locations, weights, points=None, skips_nan=skips_nan)


def backward(given: Named, skips_nan: bool = True) -> list[Tensor]:
    """The gradients of the tensors that were given."""
    *_, weights = tensors = _read(given)
    request = make_request(ATTENTION, tensors, AttentionOptions(None, skips_nan))
    found = gradients(request, given["grad_output"], _DIFFERENTIABLE)
    if "sampling_loc_attn" not in given:
        pairs = zip(_DIFFERENTIABLE, [given[name] for name in _GIVEN])
        return [laid_out(found[k].reshape(like.shape).to(like.dtype), like, 1) for k, like in pairs]
    logits = logit_gradient(weights.flatten(3), found["weights"].flatten(3))
    like = given["sampling_loc_attn"]
    packed = torch.cat([found["locations"].flatten(3), logits], dim=3)
    return [laid_out(found["value"], given["value"], 1), laid_out(packed.to(like.dtype), like, 1)]


def backward_into_buffers(given: Named) -> None:
    """The value's gradient is added to its buffer, and the others overwrite theirs."""
    check_tensors(_GIVEN, [given[name] for name in _GIVEN])
    for buffer, name in zip(_BUFFERS, _GIVEN):
        check_like(buffer, given[buffer], given[name])
    for write, name, gradient in zip(("add_", "copy_", "copy_"), _BUFFERS, backward(given)):
        buffer = getattr(given[name], write)(gradient)
        is_plain = not is_recording() and not buffer.requires_grad
        if is_plain and not gradient.is_contiguous():  # mmcv hands the buffer on
            buffer.set_(gradient.copy_(buffer))


def _read(given: Named) -> list[Any]:
    value, shapes = given["value"], given["value_spatial_shapes"]
    if "sampling_loc_attn" in given:
        locations, weights = _unpack(given["sampling_loc_attn"], given.get("K", 8))
    else:
        locations, weights = given["sampling_locations"], given["attention_weights"]
    if isinstance(value, Proxy):  # torch.fx knows no shapes
        return [value, shapes, locations, weights]
    check_tensors(_GIVEN, (value, locations, weights))
    shapes = as_tensor(shapes, value)
    _check_starts(given.get("value_level_start_index"), shapes)
    tensors = AttentionTensors(value, shapes, locations, weights)
    check_limits(ATTENTION, tensors, AttentionOptions(None, True))
    # detrex and DINO convert some tensors and not others, and so does autocast.
    return cast(ATTENTION, tensors, fast=True)


def _check_starts(starts: Any, shapes: Tensor) -> None:
    """The operator works them out itself. On an accelerator, comparing would wait for it."""
    readable = isinstance(starts, Tensor) and is_ordinary_eager((starts, shapes)) and starts.is_cpu
    if readable and shapes.is_cpu and shapes.shape[1:] == (2,):
        pixels = shapes.prod(dim=1)
        expected = (pixels.cumsum(0) - pixels).tolist()
        if starts.flatten().tolist()[: len(expected)] != expected:
            raise RuntimeError(
                f"level_start_index is {starts.tolist()}, expected {expected}: the levels must "
                f"follow one another in value"
            )


def _unpack(packed: Tensor, points: int) -> tuple[Tensor, Tensor]:
    """All the (x, y) pairs come first, and then the logits."""
    points = as_int("K", points, 1)
    if not isinstance(packed, Proxy):
        check_tensors(("sampling_loc_attn",), (packed,))
        check_rank("sampling_loc_attn", packed, "[batch, queries, heads, 3 * levels * points]")
        with untraced():
            if packed.shape[3] % (3 * points):
                raise RuntimeError(
                    f"sampling_loc_attn has {packed.shape[3]} values for each head, expected 3 for "
                    f"each of K = {points} points in each level"
                )
            if not is_dynamo_tracing():
                check_points((packed.shape[3] // (3 * points), points))
    levels = packed.shape[3] // (3 * points)
    shape = (packed.shape[0], packed.shape[1], packed.shape[2], levels, points)
    locations, logits = packed[..., : 2 * levels * points], packed[..., 2 * levels * points :]
    return locations.reshape((*shape, 2)), softmax(logits).reshape(shape)


# TrackFormer's copy has no starts.
ARGUMENTS = f"{LEVELS}? sampling_locations attention_weights"
FORWARD: Row = (forward, f"{ARGUMENTS} im2col_step")
BACKWARD: Row = (backward, f"{ARGUMENTS} grad_output im2col_step")
