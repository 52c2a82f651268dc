"""A stand-in for mx_driving's fused kernel, with the faults that its source shows."""

import sys
from types import ModuleType

import torch
from torch.nn import functional

from tests.npu.stand_ins import device
from tests.npu.stand_ins.emulator import pull_back, sample


def pretend_imported(monkeypatch):
    module = ModuleType("mx_driving")
    module.launches = []
    module.fault = lambda output: output

    def modulated_deform_conv2d(
        x, offset, mask, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, _=1
    ):
        """It drops the bias, and has one offset group whatever it is told."""
        if weight.shape[2:] != (3, 3) or x.shape[1] % 64 or len(weight) % 64:
            raise ValueError("3x3 kernels and multiples of 64 channels only")
        assert {tensor.dtype for tensor in (x, offset, mask, weight)} == {torch.float32}
        if _has_second_kernel(x, groups):
            stride = padding = dilation = 1
        steps = [(n, n) if isinstance(n, int) else n for n in (stride, padding, dilation)]
        module.launches.append(tuple(x.shape))
        return module.fault(_Fused.apply(steps, groups, x, offset, mask, weight))

    module.modulated_deform_conv2d = modulated_deform_conv2d
    monkeypatch.setitem(sys.modules, "mx_driving", module)
    is_npu = property(lambda tensor: tensor.device.type == "npu")
    monkeypatch.setattr(torch.Tensor, "is_cuda", is_npu, raising=False)
    monkeypatch.setattr(torch.jit, "script", lambda function, *_, **__: function, raising=False)
    return module


def _has_second_kernel(x, groups):
    return groups == 1 and x.shape[1] in (256, 512)


def _convolve(steps, groups, x, offset, mask, weight):
    taps = (1, 3, 3)
    rows, columns = (offset[:, axis:18:2].unflatten(1, taps) for axis in (0, 1))
    samples = sample(x, rows, columns, mask[:, :9].unflatten(1, taps), *steps, reads_edge=True)
    return functional.conv2d(samples, weight, stride=3, groups=groups)


def _like(results, tensor):
    return results if tensor.is_cpu else device.device_view(results)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, steps, groups, *tensors):
        ctx.convolve = lambda *tensors: _convolve(steps, groups, *tensors)
        ctx.save_for_backward(*tensors)
        ctx.groups = groups
        channels_last = ctx.convolve(*device.host_view(tensors)).permute(0, 2, 3, 1).contiguous()
        return _like(channels_last, tensors[0]).permute(0, 3, 1, 2)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        if not _has_second_kernel(ctx.saved_tensors[0], ctx.groups):
            images, channels, rows, columns = grad.shape
            sent = grad.permute(0, 2, 3, 1).contiguous()
            grad = sent.view(images, rows, channels, columns).transpose(1, 2)
        gradients = pull_back(ctx.convolve, *device.host_view((ctx.saved_tensors, grad)))
        return (None, None, *_like(gradients, grad))
