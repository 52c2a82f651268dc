"""Stand-ins for the code that projects copy, with room for someone's edits."""

import linecache
import sys
from contextlib import contextmanager
from types import ModuleType

_ATTENTION = """
import torch
import torch.nn.functional as F
from torch import nn
{top}

def ms_deform_attn_core_pytorch(
    value, value_spatial_shapes, sampling_locations, attention_weights{options}
):
    N, S, M, D = value.shape
    _, Q, _, L, P, _ = sampling_locations.shape
    locations, weights = sampling_locations, attention_weights
    {before}
    maps = value.split([h * w for h, w in value_spatial_shapes], dim=1)
    grids, found = {grids}, []
    for level, (h, w) in enumerate(value_spatial_shapes):
        image = maps[level].permute(0, 2, 3, 1).reshape(N * M, D, h, w)
        grid = grids[:, :, :, level].transpose(1, 2).flatten(0, 1)
        {inside}
        found.append({sampler}(image, grid, {sampling}))
    weights = weights.transpose(1, 2).reshape(N * M, 1, Q, L * P)
    out = {total}
    out = out.view(N, M * D, Q).transpose(1, 2).contiguous()
    {after}
    return out

attend = ms_deform_attn_core_pytorch
"""
_UNEDITED_ATTENTION = {
    "top": "",
    "options": "",
    "before": "pass",
    "grids": "2 * locations - 1",
    "inside": "pass",
    "sampler": "F.grid_sample",
    "sampling": "align_corners=False",
    "total": "(torch.stack(found, dim=-2).flatten(-2) * weights).sum(-1)",
    "after": "pass",
}

_FUNCTION = """
import torch
from torch.autograd.function import once_differentiable
{imports}
{top}

class Convolution(torch.autograd.Function):
    @staticmethod
    {forward_decorator}
    def forward(ctx, input, offset, weight):
        {before}
        {guard}
        {forward}
        ctx.save_for_backward(input, offset, weight)
        ctx.window = (3, 3, 1, 1, 1, 1, 1, 1, 1, 1)
        output = input.new_empty(input.shape[0], len(weight), *offset.shape[2:])
        none = torch.empty(0)
        {ext}deform_conv_forward_cuda(input, weight, offset, output, none, none, *ctx.window, 1)
        {after}
        return output

    @staticmethod
    {backward_decorator}
    def backward(ctx, grad):
        input, offset, weight = ctx.saved_tensors
        {backward_guard}
        grad_input, grad_offset, grad_weight = map(torch.zeros_like, (input, offset, weight))
        none = torch.empty(0)
        {ext}deform_conv_backward_input_cuda(
            input, offset, grad, grad_input, grad_offset, weight, none, *ctx.window, 1)
        {ext}deform_conv_backward_parameters_cuda(
            input, offset, grad, grad_weight, none, none, *ctx.window, 1, 1)
        {backward}
        return grad_input, grad_offset, grad_weight

convolve = Convolution.apply
"""
REFUSAL = "if not input.is_cuda: raise NotImplementedError('theirs')"
UNGUARDED = {"guard": "pass", "backward_guard": "pass"}
_UNEDITED_FUNCTION = {
    **dict.fromkeys(("before", "forward", "after", "backward"), "pass"),
    **dict.fromkeys(("guard", "backward_guard"), REFUSAL),
    "imports": "import deform_conv_cuda",
    "ext": "deform_conv_cuda.",
    "top": "",
    "forward_decorator": "",
    "backward_decorator": "@once_differentiable",
}


def attention_copy(**edits):
    assert edits.keys() <= _UNEDITED_ATTENTION.keys()
    return _ATTENTION.format(**_UNEDITED_ATTENTION | edits)


def autograd_function(**edits):
    """A 3x3 convolution with a padding of 1, as mmdet 1.x's is written."""
    assert edits.keys() <= _UNEDITED_FUNCTION.keys()
    return _FUNCTION.format(**_UNEDITED_FUNCTION | edits)


@contextmanager
def as_the_script(text):
    """Runs the text as ``__main__``, which is quicker than an import."""
    script, real, file = ModuleType("__main__"), sys.modules["__main__"], "<a script>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    sys.modules["__main__"] = script
    try:
        exec(compile(text, file, "exec"), vars(script))
        yield script
    finally:
        sys.modules["__main__"] = real
        linecache.cache.pop(file, None)
        if "Convolution" in vars(script):  # or every later patch() would look at it again
            del script.Convolution.forward
