"""Stand-ins for mx_driving's fused kernels, with the faults that their source shows."""

import sys
from types import ModuleType

import torch
from torch.nn import functional

from tests.npu.emulator import pull_back, sample
from tests.support.stand_ins import device


def pretend_imported(monkeypatch):
    module = ModuleType("mx_driving")
    module.launches = []
    module.cost = 1  # Attention takes so long on the device's clock.
    module.fault = lambda output: output  # A test may replace this, to spoil each result.

    def modulated_deform_conv2d(
        x,
        offset,
        mask,
        weight,
        bias=None,
        stride=1,
        padding=0,
        dilation=1,
        groups=1,
        deformable_groups=1,
    ):
        """It drops the bias, and has one offset group whatever it is told."""
        if weight.shape[2:] != (3, 3) or x.shape[1] % 64 or len(weight) % 64:
            raise ValueError("3x3 kernels and multiples of 64 channels only")
        assert {tensor.dtype for tensor in (x, offset, mask, weight)} == {torch.float32}
        if _has_second_kernel(x, groups):
            stride = padding = dilation = 1
        steps = [_pair(step) for step in (stride, padding, dilation)]
        module.launches.append(tuple(x.shape))
        return module.fault(_Fused.apply(steps, groups, x, offset, mask, weight))

    def multi_scale_deformable_attn(value, shapes, starts, locations, weights):
        """It rounds locations and weights to the value's dtype."""
        if 0 in (*value.shape, *weights.shape) or value.dtype not in (torch.half, torch.float):
            raise ValueError("float32 or float16 tensors that are not empty only")
        if value.shape[3] > 256 or weights.shape[3] * weights.shape[4] > 64:
            raise ValueError("at most 256 channels and 64 points")
        assert value.shape[2] <= 8, "the manual's limit"
        assert value.shape[3] % 8 == 0, "the manual's limit"
        module.launches.append(tuple(value.shape))
        device.clock.advance(module.cost)
        levels = torch.column_stack(device.host_view((shapes.int(), starts.int()))).tolist()
        samples = (locations.type_as(value), weights.type_as(value))
        return module.fault(_Attention.apply(levels, value, *samples))

    module.multi_scale_deformable_attn = multi_scale_deformable_attn
    module.modulated_deform_conv2d = modulated_deform_conv2d
    monkeypatch.setitem(sys.modules, "mx_driving", module)
    # Importing the real package rewires torch in these two ways.
    is_npu = property(lambda tensor: tensor.device.type == "npu")
    monkeypatch.setattr(torch.Tensor, "is_cuda", is_npu, raising=False)
    monkeypatch.setattr(torch.jit, "script", lambda function, *_, **__: function, raising=False)
    return module


def _pair(value):
    return (value, value) if isinstance(value, int) else value


def _has_second_kernel(x, groups):
    """The second kernel ignores stride, padding and dilation. Only its backward is right."""
    return groups == 1 and x.shape[1] in (256, 512)


def _convolve(steps, groups, x, offset, mask, weight):
    taps = (1, 3, 3)  # It reads the first offset group alone.
    offset_y = offset[:, 0:18:2].unflatten(1, taps)
    offset_x = offset[:, 1:18:2].unflatten(1, taps)
    samples = sample(x, offset_y, offset_x, mask[:, :9].unflatten(1, taps), *steps, reads_edge=True)
    return functional.conv2d(samples, weight, stride=3, groups=groups)


def _on_device_of(results, tensor):
    return results if tensor.is_cpu else device.device_view(results)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, steps, groups, *tensors):
        ctx.convolve = lambda *tensors: _convolve(steps, groups, *tensors)
        ctx.save_for_backward(*tensors)
        ctx.groups = groups
        channels_last = ctx.convolve(*device.host_view(tensors)).permute(0, 2, 3, 1).contiguous()
        return _on_device_of(channels_last, tensors[0]).permute(0, 3, 1, 2)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        if not _has_second_kernel(ctx.saved_tensors[0], ctx.groups):
            # The gradient is sent as N, H, W, C, and the kernel reads it as N, H, C, W.
            images, channels, rows, columns = grad.shape
            sent = grad.permute(0, 2, 3, 1).contiguous()
            grad = sent.view(images, rows, channels, columns).transpose(1, 2)
        gradients = pull_back(ctx.convolve, *device.host_view((ctx.saved_tensors, grad)))
        return (None, None, *_on_device_of(gradients, grad))


def _attend(levels, value, locations, weights):
    """Where the kernel could read wild memory, this raises."""
    pixels = value.shape[1]
    depth = value.shape[3]
    assert (locations.abs() < 2**8).all(), "a location that is no address"
    rows = functional.pad(value.float().transpose(1, 2), (0, 0, 0, 1))  # The last is the outside.
    total = 0
    for (height, width, start), place, weight in zip(
        levels,
        locations.float().transpose(1, 2).unbind(3),
        weights.float().transpose(1, 2).unbind(3),
    ):
        assert 0 <= min(height, width, start) <= start + height * width <= pixels, "a wild level"
        x, y = (place * torch.tensor([width, height]) - 0.5).unbind(4)
        counts = (x > -1) & (y > -1) & (x < width) & (y < height)
        x = torch.where(counts, x, -2)
        y = torch.where(counts, y, -2)
        weight = torch.where(counts, weight, 0)
        left = x.detach().floor()
        top = y.detach().floor()
        for row, row_share in ((top, top + 1 - y), (top + 1, y - top)):
            for column, share in ((left, left + 1 - x), (left + 1, x - left)):
                inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
                address = torch.where(inside, start + row.long() * width + column.long(), pixels)
                read = rows.gather(2, address.flatten(2)[..., None].expand(-1, -1, -1, depth))
                factor = (weight * row_share * share)[..., None]
                total += (read.view(*x.shape, depth) * factor).sum(dim=3)
    return total.transpose(1, 2).flatten(2).to(value.dtype).clone()


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, levels, *tensors):
        ctx.attend = lambda *tensors: _attend(levels, *tensors)
        ctx.save_for_backward(*tensors)
        return _on_device_of(ctx.attend(*device.host_view(tensors)), tensors[0])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        gradients = pull_back(ctx.attend, *device.host_view((ctx.saved_tensors, grad)))
        return (None, *_on_device_of(gradients, grad))
