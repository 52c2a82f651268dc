"""Plans and runs kernel/gather.h, which serves both the aggregation and attention."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deform_compat.core.cutting import ceil_div
from deform_compat.core.dtypes import HALF_DTYPES, working_dtype
from deform_compat.cpu import buffers
from deform_compat.cpu.buffers import image_runs, part_of, scratch
from deform_compat.cpu.jobs import GatherJob
from deform_compat.cpu.library import library, reasons, too_large
from deform_compat.cpu.threads import thread_count
from deform_compat.operators.backend import Backend
from deform_compat.operators.base import Call, CallT, Gradients, Wanted, differentiable

_COPIED_VALUES = 1 << 21  # in one run of images, where tensors must be copied
_LONGEST_ITEM = 1 << 30  # multiplications: a fraction of a second, so that Ctrl-C is seen
_PARTS_PER_THREAD = 8  # so that a slow core holds nobody up
_QUERIES_IN_PART = 16  # at least


class Level(NamedTuple):
    height: int
    width: int
    taps: tuple[tuple[int, int], ...]  # each one's y and x from the window's centre


class Shape(NamedTuple):
    """Of one image."""

    queries: int
    heads: int
    depth: int
    levels: tuple[Level, ...]
    fields: tuple[tuple[str, Any], ...]  # those of the job that only one operator sets

    @property
    def work(self) -> int:
        return 4 * self.queries * self.heads * self.depth * sum(len(v.taps) for v in self.levels)


class GatherBackend(Backend[CallT]):
    name = "cpu"

    def __init__(self, shape_of: Callable[[CallT], Shape]) -> None:
        self._shape_of = shape_of

    def reasons(self, call: CallT) -> list[str]:
        images, *_, channels = call.output_shape
        pixels = call.input.numel() // max(images * channels, 1)
        return reasons(call) or too_large(pixels, channels, getattr(call, "taps", 0))

    def forward(self, call: CallT) -> Tensor:
        output = buffers.with_huge_pages(call.input.new_empty(call.output_shape))
        for job, images in _jobs(self._shape_of(call), _floats(call), copies=False):
            job.point_at(output=part_of(output, images))
            library().run("gather_sums", job, working_dtype(output.dtype))
        return output

    def backward(self, call: CallT, grad: Tensor, wanted: Wanted) -> Gradients:
        found = buffers.gradient_buffers(call, wanted)
        grad_value, grad_positions, grad_weights = map(found.get, differentiable(call))
        dtype = working_dtype(grad.dtype)
        widened = grad_value is not None and grad.dtype in HALF_DTYPES
        for job, images in _jobs(self._shape_of(call), (*_floats(call), grad), copies=widened):
            target = total = part_of(grad_value, images)
            if target is not None and widened:
                total = target.new_empty(target.shape, dtype=dtype)
            banded = total is not None and job.bands > 1
            job.point_at(
                grad_value=total,
                grad_positions=part_of(grad_positions, images),
                grad_weights=part_of(grad_weights, images),
                reach=scratch(library().ask("reach_bytes", job)) if banded else None,
            )
            if grad_positions is not None or grad_weights is not None or banded:
                library().run("gather_dots", job, dtype)
            if target is not None and total is not None:
                library().run("gather_scatter", job, dtype)
                if widened:
                    target.copy_(total)
            del job, total  # before the next run's are made
        return found


def _floats(call: Call) -> list[Tensor]:
    """The value, positions and weights."""
    return [tensor for tensor in call.tensors if tensor.is_floating_point()]


def _jobs(shape: Shape, tensors: Sequence[Tensor], copies: bool) -> Iterator[tuple[GatherJob, Any]]:
    batch = step = min(map(len, tensors))
    if copies or not all(tensor.is_contiguous() for tensor in tensors):
        step = max(_COPIED_VALUES * batch // max(tensor.numel() for tensor in tensors), 1)
    for images in image_runs(batch, step):
        count = batch if images is None else images.stop - images.start
        job = planned(shape, count, thread_count(count * shape.work)).copy()
        parts = [(t if images is None else t[images]).contiguous() for t in tensors]
        job.point_at(**dict(zip(("value", "positions", "weights", "grad"), parts)))
        del parts
        yield job, images
        job._alive.clear()


@functools.lru_cache(maxsize=256)
def planned(shape: Shape, images: int, threads: int) -> GatherJob:
    starts = [0, *itertools.accumulate(level.height * level.width for level in shape.levels)]
    by_level = zip(shape.levels, starts)
    taps = [(h, w, start, *tap) for (h, w, own), start in by_level for tap in own]
    least = ceil_div(shape.work, _LONGEST_ITEM)  # parts of an image
    query_parts = max(ceil_div(_PARTS_PER_THREAD * threads, images) * (threads > 1), least)
    head_parts, bands = _value_parts(shape, images, threads, least)
    job = GatherJob(
        threads=threads,
        images=images,
        pixels=starts[-1],
        queries=shape.queries,
        heads=shape.heads,
        depth=shape.depth,
        taps=len(taps),
        query_parts=min(query_parts, ceil_div(shape.queries, _QUERIES_IN_PART)),
        head_parts=head_parts,
        bands=bands,
        **dict(shape.fields),
    )
    with torch.inference_mode(False):
        tap_table = torch.tensor(taps, device="cpu")
        band_table = torch.tensor(band_rows(shape.levels, bands), device="cpu")
    job.point_at(tap_table=tap_table, band_table=band_table)
    return job


def _value_parts(shape: Shape, images: int, threads: int, least: int) -> tuple[int, int]:
    """Heads are split first, since every band must locate the samples near it again."""

    def time(parts: tuple[int, int]) -> float:
        head_parts, bands = parts
        share = ceil_div(shape.heads, head_parts) / bands
        rounds = ceil_div(images * head_parts * bands, threads)
        return rounds * share * (1 + 0.1 * math.log2(bands)) * (1 + 0.01 * math.log2(head_parts))

    choices = [
        (head_parts, max(ceil_div(needed, head_parts), 1))
        for head_parts in range(1, min(shape.heads, max(2 * threads, least)) + 1)
        for needed in (least, max(threads // images, least), max(threads, least))
    ]
    return min(choices, key=time)


def band_rows(levels: Sequence[Level], bands: int) -> list[tuple[int, int, int, int]]:
    """Runs of pixels with equal shares of the samples, each with the taps of its levels."""
    pixels = [0, *itertools.accumulate(level.height * level.width for level in levels)]
    taps = [0, *itertools.accumulate(len(level.taps) for level in levels)]

    def edge(band: int) -> int:
        share = taps[-1] * band  # in taps, times bands
        level = bisect.bisect_right(taps, share // bands) - 1
        area, count = pixels[level + 1] - pixels[level], taps[level + 1] - taps[level]
        return pixels[level] + area * (share - taps[level] * bands) // (count * bands)

    def row(first: int, end: int) -> tuple[int, int, int, int]:
        low, high = bisect.bisect_right(pixels, first) - 1, bisect.bisect_left(pixels, end)
        return (first, end, taps[low], taps[high]) if first < end else (first, end, 0, 0)

    edges = [0, *map(edge, range(1, bands)), pixels[-1]]
    return list(map(row, edges, edges[1:]))
