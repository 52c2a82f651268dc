"""The float64 reference: slow, plain, on the CPU, and sharing no mathematics with any back end."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from deform_compat.core.calls import AggregateCall, Call, CallT, ConvCall, Tensors
from deform_compat.core.torch_state import private_autograd


def in_float64(call: CallT) -> CallT:
    # Two steps, because some devices have no float64.
    return call.with_tensors([None if t is None else t.cpu().double() for t in call.tensors])


def output(call: Call) -> Tensor:
    """The operator's result for a float64 CPU call. Autograd gives its derivatives."""
    return _convolve(call) if isinstance(call, ConvCall) else _aggregate(call)


def output_and_gradients(call: CallT, grad: Tensor) -> tuple[Tensor, Tensors]:
    with private_autograd():
        leaves = [
            None if t is None else t.detach().clone().requires_grad_()
            for t in in_float64(call).tensors
        ]
        result = output(call.with_tensors(leaves))
        present = [leaf for leaf in leaves if leaf is not None]
        found = iter(torch.autograd.grad(result, present, grad.detach().cpu().double()))
    return result.detach(), tuple(None if leaf is None else next(found) for leaf in leaves)


def tap_positions(call: Call) -> Iterator[tuple[Tensor, Tensor]]:
    """For each tap in turn, y and x as [N, groups, Ho, Wo]."""
    (kh, kw), (sh, sw), (ph, pw), (dh, dw) = call.window
    rows, columns = call.output_size
    top = torch.arange(rows, dtype=torch.float64, device="cpu")[:, None] * sh - ph
    left = torch.arange(columns, dtype=torch.float64, device="cpu") * sw - pw
    if isinstance(call, ConvCall):
        offset = call.offset.unflatten(1, (call.offset_groups, call.taps, 2))
        for k in range(call.taps):
            i, j = divmod(k, kw)
            yield top + i * dh + offset[:, :, k, 0], left + j * dw + offset[:, :, k, 1]
        return
    offset = call.offset.permute(0, 3, 1, 2).unflatten(1, (call.groups, call.taps, 2))
    taps = [(i, j) for i in range(kw) for j in range(kh)]
    if call.remove_center:
        taps.remove((kw // 2, kh // 2))
    ch, cw = dh * (kh - 1) // 2, dw * (kw - 1) // 2
    for k, (i, j) in enumerate(taps):
        yield (
            top + ch + call.offset_scale * (j * dh - ch + offset[:, :, k, 1]),
            left + cw + call.offset_scale * (i * dw - cw + offset[:, :, k, 0]),
        )


def _bilinear(image: Tensor, y: Tensor, x: Tensor, zero_edge: bool) -> Tensor:
    """Samples [N, groups, D, H, W] at [N, groups, Ho, Wo], giving [N, groups, D, Ho, Wo]."""
    depth, height, width = image.shape[2:]
    pixels = torch.nn.functional.pad(image.flatten(3), (0, 1))  # the extra pixel is the outside
    undefined = y.isnan() | x.isnan()
    on_edge = (y == -1) | (x == -1)
    near = (y >= -1) & (y < height) & (x >= -1) & (x < width)
    if zero_edge:
        near = near & ~on_edge
    y, x = torch.where(near, y, 0.0), torch.where(near, x, 0.0)
    top, left = y.detach().floor(), x.detach().floor()
    total = torch.zeros_like(y).masked_fill(undefined, float("nan")).unsqueeze(2)
    for row, row_weight in ((top, top + 1 - y), (top + 1, y - top)):
        for column, column_weight in ((left, left + 1 - x), (left + 1, x - left)):
            inside = near & (row >= 0) & (row < height) & (column >= 0) & (column < width)
            index = torch.where(inside, row * width + column, height * width).long()
            value = pixels.gather(3, index.flatten(2).unsqueeze(2).expand(-1, -1, depth, -1))
            value = value.unflatten(3, y.shape[2:])
            # A sample on the edge has a slope but no value, whatever the border holds.
            value = value.masked_fill(on_edge.unsqueeze(2) & ~value.isfinite(), 0)
            total = total + value * (row_weight * column_weight).unsqueeze(2)
    return total


def _convolve(call: ConvCall) -> Tensor:
    image = call.input.unflatten(1, (call.offset_groups, -1))
    out_channels, group_channels = call.weight.shape[:2]
    weight = call.weight.reshape(
        call.groups, out_channels // call.groups, group_channels, call.taps
    )
    total: Tensor = image.new_zeros(call.output_shape)
    for k, (y, x) in enumerate(tap_positions(call)):
        samples = _bilinear(image, y, x, call.zero_edge)
        if call.mask is not None:
            samples = samples * call.mask[:, k :: call.taps].unsqueeze(2)
        samples = samples.flatten(1, 2).unflatten(1, (call.groups, group_channels))
        total = total + torch.einsum("goc,ngchw->ngohw", weight[..., k], samples).flatten(1, 2)
    return total if call.bias is None else total + call.bias.reshape(-1, 1, 1)


def _aggregate(call: AggregateCall) -> Tensor:
    depth = call.input.shape[3] // call.groups
    image = call.input.permute(0, 3, 1, 2).unflatten(1, (call.groups, depth))
    mask = call.mask.permute(0, 3, 1, 2)
    total: Tensor = image.new_zeros(())
    for k, (y, x) in enumerate(tap_positions(call)):
        total = total + _bilinear(image, y, x, call.zero_edge) * mask[:, k :: call.taps, None]
    return total.flatten(1, 2).permute(0, 2, 3, 1)
