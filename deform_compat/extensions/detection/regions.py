"""RoIAlign and RoIPool, on torchvision's kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from deform_compat.core.arguments import (
    MOST_POINTS,
    Sizes,
    as_int,
    as_sizes,
    check_like,
    check_tensors,
)
from deform_compat.core.differentiation import own_autograd
from deform_compat.core.dtypes import working_dtype
from deform_compat.core.torch_state import untraced
from deform_compat.extensions.detection.devices import for_torchvision
from deform_compat.extensions.roi_pooling.rois import check_rois

MOST_ELEMENTS = 2**31 - 1  # torchvision indexes with an int.


class RoiAlign(NamedTuple):
    """The options of ``torchvision.ops.roi_align``."""

    output_size: Sizes
    spatial_scale: float
    sampling_ratio: int
    aligned: bool


def roi_align(input: Tensor, rois: Tensor, options: RoiAlign) -> Tensor:
    _check_rois(input, rois, options)
    output = input.new_empty((rois.shape[0], input.shape[1], *options.output_size))
    roi_align_forward(input, rois, options, output)
    return output


def roi_align_gradient(
    grad_output: Tensor, rois: Tensor, options: RoiAlign, shape: Sizes
) -> Tensor:
    """The gradient of an input that has this shape."""
    check_tensors(("grad_output",), (grad_output,))
    grad_input = grad_output.new_zeros(shape)
    roi_align_backward(grad_output, rois, options, grad_input)
    return grad_input


def with_last_pixels(maps: Tensor, rois: Tensor, options: RoiAlign) -> tuple[Tensor, RoiAlign]:
    """The boxes and the options with which torchvision computes mmdet's first RoIAlign.

    There a box includes its last pixel, and has no least size. torchvision drops the least size
    only for aligned boxes, which it moves back by half a pixel. So they are moved forward here.
    """
    _check_rois(maps, rois, options)
    rois = rois.to(working_dtype(rois.dtype))
    starts = rois[:, 1:3] * options.spatial_scale
    ends = torch.maximum((rois[:, 3:] + 1) * options.spatial_scale, starts)
    moved = torch.cat([rois[:, :1], starts + 0.5, ends + 0.5], dim=1)
    return moved, RoiAlign(options.output_size, 1.0, options.sampling_ratio, aligned=True)


def roi_align_forward(input: Tensor, rois: Tensor, options: RoiAlign, output: Tensor) -> None:
    """Overwrites ``output``."""
    import torchvision

    check_pooling(input, rois, output, options)
    input, rois = for_torchvision("roi_align", input, rois)
    size, scale, ratio, aligned = options
    output.copy_(torchvision.ops.roi_align(input, rois, size, scale, ratio, aligned))


def roi_align_backward(
    grad_output: Tensor, rois: Tensor, options: RoiAlign, grad_input: Tensor
) -> None:
    """Adds to ``grad_input``."""
    check_pooling(grad_input, rois, grad_output, options, "grad_input", "grad_output")
    grad_output, rois = for_torchvision("_roi_align_backward", grad_output, rois)
    size, scale, ratio, aligned = options
    gradient = torch.ops.torchvision._roi_align_backward(
        grad_output, rois, scale, *size, *grad_input.shape, ratio, aligned
    )
    grad_input.add_(gradient.to(grad_input.device))


def roi_pool_forward(
    input: Tensor, rois: Tensor, output_size: Sizes, spatial_scale: float
) -> tuple[Tensor, Tensor]:
    """Each bin's maximum, and the place of that maximum."""
    output_size = _check_rois(input, rois, RoiAlign(output_size, spatial_scale, 1, aligned=False))
    maps, rois = for_torchvision("roi_pool", input, rois)
    output, places = torch.ops.torchvision.roi_pool(maps, rois, spatial_scale, *output_size)
    return output.to(input), places.to(input.device)


def roi_pool_backward(
    grad_output: Tensor, input: Tensor, rois: Tensor, output_size: Sizes, spatial_scale: float
) -> Tensor:
    """It finds the maxima again, since the caller's places would become addresses unchecked."""
    with own_autograd():
        leaf = input.detach().requires_grad_()
        output, _ = roi_pool_forward(leaf, rois, output_size, spatial_scale)
        (gradient,) = torch.autograd.grad(output, leaf, grad_output)
        return gradient


def check_pooling(
    maps: Tensor,
    rois: Tensor,
    pooled: Tensor,
    options: RoiAlign,
    maps_name: str = "input",
    pooled_name: str = "output",
) -> None:
    """``maps`` is the input or its gradient, and ``pooled`` is the output or its gradient."""
    names = (maps_name, "rois", pooled_name)
    tensors = (maps, rois, pooled)
    check_tensors(names, tensors)
    size = _check_rois(maps, rois, options)
    with untraced():
        check_like(pooled_name, pooled, maps, (rois.shape[0], maps.shape[1], *size))
        for name, tensor in zip(names, tensors):
            as_int(f"the number of elements in {name}", tensor.numel(), 0, MOST_ELEMENTS)


def _check_rois(maps: Tensor, rois: Tensor, options: RoiAlign) -> Sizes:
    """It gives the output size, in plain integers."""
    check_tensors(("input", "rois"), (maps, rois))
    with untraced():
        size = as_sizes("the output size", options.output_size, minimum=1, maximum=MOST_POINTS)
    # mmcv refuses a reversed box only on a CPU.
    is_ordered = bool(options.aligned) and rois.is_cpu
    check_rois(maps, rois, size, options.spatial_scale, options.sampling_ratio, ordered=is_ordered)
    return size
