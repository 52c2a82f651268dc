"""A stand-in for a cloned project's model, whose attention is in an extension that is not built."""

import torch
from net import _C
from torch import nn


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *tensors):
        ctx.save_for_backward(*tensors)
        return _C.ms_deform_attn_forward(*tensors, 64)

    @staticmethod
    def backward(ctx, grad):
        value, locations, weights = _C.ms_deform_attn_backward(*ctx.saved_tensors, grad, 64)
        return value, None, None, locations, weights


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.locations = nn.Parameter(torch.rand(1, 5, 1, 1, 4, 2))
        self.weights = nn.Parameter(torch.rand(1, 5, 1, 1, 4))
        self.register_buffer("shapes", torch.tensor([[32, 48]]))
        self.register_buffer("starts", torch.tensor([0]))

    def forward(self, image):
        value = image.flatten(2).transpose(1, 2)[:, :, None].contiguous()
        return Attend.apply(value, self.shapes, self.starts, self.locations, self.weights)


def build_model():
    return Detector()
