"""The portable attention: a few heads of a few images at a time, in tiles of queries."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from deform_compat.operators.attention.call import AttentionCall
from deform_compat.operators.attention.decomposition import (
    Geometry,
    Located,
    geometry_of,
    locate,
    table_of,
)
from deform_compat.operators.attention.levels import read_levels
from deform_compat.operators.attention.samples import PROBES
from deform_compat.operators.backend import new_gradients
from deform_compat.operators.base import Gradients, Wanted
from deform_compat.portable import tiles
from deform_compat.portable.base import PortableBackend
from deform_compat.portable.sampler import blend, dot

_VALUES_PER_SAMPLE = 48  # coordinates, rows and weights


class PortableAttention(PortableBackend[AttentionCall]):
    probes = PROBES

    def forward(self, call: AttentionCall) -> Tensor:
        geometry, output = _geometry(call), call.value.new_empty(call.output_shape)
        by_head = output.unflatten(2, call.value.shape[2:])
        for images, heads, query_tiles in _pieces(call):
            value = call.value[images, :, heads]
            table = table_of(value)
            for tile in [(images, queries, heads) for queries in query_tiles]:
                found = locate(
                    geometry, value, call.locations[tile], call.weights[tile], call.skips_nan
                )
                weights = found.cells.corner_weights(found.weights)
                sums = blend(table, torch.stack(found.corners, -1), weights, sum(call.points))
                by_head[tile].copy_(sums.view(by_head[tile].shape) + geometry.poison)
        return output

    def backward(self, call: AttentionCall, grad: Tensor, wanted: Wanted) -> Gradients:
        geometry, grad = _geometry(call), grad.unflatten(2, call.value.shape[2:])
        buffers = new_gradients(call, wanted)
        grad_value, _, grad_locations, grad_weights = map(buffers.get, call.operator.names)
        for images, heads, query_tiles in _pieces(call):
            value = call.value[images, :, heads]
            table = table_of(value)
            grad_table = None if grad_value is None else torch.zeros_like(table)
            for tile in [(images, queries, heads) for queries in query_tiles]:
                found = locate(
                    geometry, value, call.locations[tile], call.weights[tile], call.skips_nan
                )
                part = grad[tile].to(table.dtype).unsqueeze(3)
                if grad_table is not None:
                    for rows, weight in zip(
                        found.corners, found.cells.corner_weights(found.weights)
                    ):
                        shares = (part * weight.unsqueeze(4)).flatten(0, 3)
                        grad_table.index_add_(0, rows.flatten().long(), shares)
                if grad_locations is not None or grad_weights is not None:
                    results = _sample_gradients(geometry, found, table, part)
                    for target, result in zip((grad_locations, grad_weights), results):
                        if target is not None:
                            target[tile].copy_(result)
            if grad_value is not None and grad_table is not None:
                grad_value[images, :, heads].copy_(grad_table[1:].view(value.shape))
        return buffers


def _geometry(call: AttentionCall) -> Geometry:
    if call.value.is_cpu:  # where a clear error is free
        read_levels(call.spatial_shapes, call.value)
    return geometry_of(call)


def _pieces(call: AttentionCall) -> Iterator[tuple[slice, slice, list[slice]]]:
    """Images and heads that share a table, and their tiles of queries."""
    (batch, pixels, heads, depth), queries = call.value.shape, call.locations.shape[1]
    budget = tiles.tile_budget(call.value)
    planes = max(budget // ((pixels + 1) * depth), 1)
    head_step, image_step = min(planes, heads), min(max(planes // heads, 1), batch)
    per_query = image_step * head_step * sum(call.points) * (2 * depth + _VALUES_PER_SAMPLE)
    query_tiles = list(tiles.even_slices(queries, max(budget // per_query, 1)))
    cuts = tiles.even_slices(batch, image_step), tiles.even_slices(heads, head_step)
    return ((images, some, query_tiles) for images, some in itertools.product(*cuts))


def _sample_gradients(
    geometry: Geometry, found: Located, table: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    """Those of the locations and of the weights."""
    top_left, top_right, bottom_left, bottom_right = (
        dot(table.index_select(0, rows.flatten()), grad, rows.shape) for rows in found.corners
    )
    _, down, right = found.cells
    across_top, across_bottom = top_right - top_left, bottom_right - bottom_left
    top, bottom = top_left + right * across_top, bottom_left + right * across_bottom
    along_x = (across_top + down * (across_bottom - across_top)) * geometry.width
    slopes = torch.stack([along_x, (bottom - top) * geometry.height], dim=4)
    ignored = ~found.counts
    return (
        (slopes * found.weights.unsqueeze(4)).masked_fill(ignored.unsqueeze(4), 0),
        (top + down * (bottom - top)).masked_fill(ignored, 0),
    )


BACKEND = PortableAttention()
