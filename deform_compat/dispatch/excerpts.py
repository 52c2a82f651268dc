"""Compares a call of any size with the reference, by cutting small calls out of it.

An excerpt is a block of output pixels with the part of the image that they read. Under an output
gradient that is zero outside the blocks, the call's gradients are the sum of the excerpts'.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deform_compat.core import reference
from deform_compat.core.calls import Call, ConvCall, Pair, Tensors, tensor_names, working_dtype
from deform_compat.core.comparison import Difference, near_kinks, tolerance

_WHOLE_CALL_BUDGET = 1 << 18  # sampled values
_BLOCK_SIDE = 8


class Excerpt(NamedTuple):
    call: Any
    places: tuple[Any, ...]  # the index of its part of the output, then of each tensor


def whole(call: Call) -> list[Excerpt]:
    return [Excerpt(call, (...,) * (1 + len(call.tensors)))]


def choose_excerpts(call: Call) -> list[Excerpt]:
    """A small call whole; of a large one, the first, a middle and the last block. None overlap."""
    channels = call.input.shape[1 if isinstance(call, ConvCall) else 3]
    lengths = (call.input.shape[0], *call.output_size)
    if max(math.prod(lengths) * channels, call.input.numel()) * call.taps <= _WHOLE_CALL_BUDGET:
        return whole(call)
    sides = (1, *(min(max(length // 3, 1), _BLOCK_SIDE) for length in call.output_size))
    corners = {
        tuple((length - side) * half // 2 for length, side in zip(lengths, sides))
        for half in range(3)
    }
    return [
        _cut(call, *(slice(start, start + side) for start, side in zip(corner, sides)))
        for corner in sorted(corners)
    ]


def _cut(call: Any, images: slice, rows: slice, columns: slice) -> Excerpt:
    def place(*pixels: slice) -> tuple[slice, ...]:
        return (images, slice(None), *pixels) if isinstance(call, ConvCall) else (images, *pixels)

    def cropped(places: dict[str, Any], origin: Pair) -> Any:
        """Negative padding moves the window to where the block begins."""
        starts = zip(call.window.padding, (rows.start, columns.start), call.window.stride, origin)
        padding = tuple(pad - first * stride + shift for pad, first, stride, shift in starts)
        tensors = [
            None if tensor is None else tensor[places.get(name, ...)]
            for name, tensor in zip(tensor_names(call), call.tensors)
        ]
        return call.with_tensors(tensors)._replace(window=call.window._replace(padding=padding))

    block = place(rows, columns)
    places = {"input": place(slice(0), slice(0)), "offset": block, "mask": block}
    positions = zip(*reference.tap_positions(reference.in_float64(cropped(places, (0, 0)))))
    reads = [_span(torch.stack(axis), length) for axis, length in zip(positions, call.image_size)]
    places["input"] = place(*reads)
    return Excerpt(
        cropped(places, (reads[0].start, reads[1].start)),
        (block, *(places.get(name, ...) for name in tensor_names(call))),
    )


def _span(coordinates: Tensor, length: int) -> slice:
    """With a margin, so that no sample meets an edge that the whole image does not have."""
    start = min(max(math.floor(float(coordinates.min())) - 1, 0), length)
    return slice(start, min(max(math.floor(float(coordinates.max())) + 3, start), length))


def excerpt_grad(call: Call, excerpts: Sequence[Excerpt]) -> Tensor:
    """Seeded, zero outside the blocks, and more often positive, so that its sums do not cancel."""
    generator = torch.Generator(device="cpu").manual_seed(0)
    grad = call.input.new_zeros(call.output_shape)
    for excerpt in excerpts:
        values = torch.empty(excerpt.call.output_shape, dtype=torch.float32, device="cpu")
        values.uniform_(-0.5, 1.0, generator=generator)
        grad[excerpt.places[0]].copy_(values.to(grad.dtype))
    return grad


def compare_excerpts(
    call: Any,
    excerpts: Sequence[Excerpt],
    results: Tensors,
    grad: Tensor | None,
    reduced_precision: bool,
) -> list[Difference]:
    """``results`` are the output and, under ``grad``, the gradients. Any of them may be None."""
    expected = [_reference(excerpt.call, excerpt, grad) for excerpt in excerpts]
    uncancelled = None
    differences = []
    names = ("output", *(f"grad_{name}" for name in tensor_names(call)))
    for index, (name, actual) in enumerate(zip(names, results)):
        if actual is None or actual.numel() == 0:
            continue
        # Under autocast, a result may be rounded to a coarser dtype than the input's.
        coarser = call._replace(input=torch.empty(0, *call.input.shape[1:], dtype=actual.dtype))
        allowed = max(tolerance(call, reduced_precision), tolerance(coarser, reduced_precision))
        error, scale = _error_and_scale(call, excerpts, index, actual, expected)
        if not error <= allowed * scale:
            # Rounding follows the terms of a sum. On a flat image, say, the sum is far smaller.
            uncancelled = uncancelled or [_reference(_scrambled(e.call), e, grad) for e in excerpts]
            scale = max(scale, *(_largest(values[index]) for values in uncancelled))
        differences.append(Difference(name, error / scale, allowed))
    return differences


def _reference(call: Any, excerpt: Excerpt, grad: Tensor | None) -> tuple[Any, ...]:
    if grad is None:
        return (reference.output(reference.in_float64(call)),)
    output, gradients = reference.output_and_gradients(call, grad[excerpt.places[0]])
    return output, *gradients


def _scrambled(call: Any) -> Any:
    """The same call with a random sign on each pixel."""
    generator = torch.Generator(device="cpu").manual_seed(0)
    signs = torch.randint(2, call.input.shape, generator=generator, device="cpu") * 2 - 1
    return call._replace(input=call.input.cpu() * signs)


def _error_and_scale(
    call: Any,
    excerpts: Sequence[Excerpt],
    index: int,
    actual: Tensor,
    references: Sequence[tuple[Any, ...]],
) -> tuple[float, float]:
    limits = torch.finfo(actual.dtype)
    parts = [(e.places[index], values[index]) for e, values in zip(excerpts, references)]
    if index == 0:
        actual = torch.cat([actual[place].cpu().flatten() for place, _ in parts])
        expected = torch.cat([values.flatten() for _, values in parts])
    else:
        expected = torch.zeros(actual.shape, dtype=working_dtype(actual.dtype), device="cpu")
        for place, values in parts:
            expected[place] += values
    error = actual.cpu() - expected
    scale = _largest(expected)
    if scale > 0.99 * limits.max:  # the dtype may rightly overflow there
        error.masked_fill_(expected.abs() > 0.99 * limits.max, 0)
    if index == 2:
        for excerpt in excerpts:
            # How near is near depends on the size of the whole image.
            kinks = near_kinks(excerpt.call._replace(input=call.input[:0]))
            error[excerpt.places[index]].masked_fill_(kinks, 0)
    return _largest(error), max(min(scale, limits.max), limits.tiny)


def _largest(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, math.inf)) if values.numel() else 0.0
