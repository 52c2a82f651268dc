"""mmcv's ``nms`` and ``roi_align`` entry points, on torchvision's operators."""

from __future__ import annotations

import torch
from torch import Tensor

from deform_compat.core.arguments import as_pair, check_like, check_rank, check_tensors
from deform_compat.core.dtypes import working_dtype
from deform_compat.core.torch_dispatcher import dispatch_key
from deform_compat.core.torch_state import is_compiling, is_plain_eager, untraced
from deform_compat.extensions.refusal import unsupported
from deform_compat.operators.conv import stock

_AVERAGE = 1  # mmcv's pool_mode


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """The kept indices, best first. ``offset`` is added to each box's width and height."""
    import torchvision

    check_tensors(("boxes", "scores"), (boxes, scores))
    with untraced():
        if boxes.shape[1:] != (4,) or scores.shape != boxes.shape[:1]:
            raise RuntimeError(
                f"boxes and scores have shapes {tuple(boxes.shape)} and {tuple(scores.shape)}, "
                f"expected [count, 4] and [count]"
            )
    corners, scores = _for_torchvision("nms", boxes, scores)
    if offset:
        corners = torch.cat([corners[:, :2], corners[:, 2:] + offset], dim=1)
    kept: Tensor = torchvision.ops.nms(corners, scores, iou_threshold)
    return kept.to(boxes.device)


def roi_align_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    """Overwrites ``output``."""
    import torchvision

    size = (aligned_height, aligned_width)
    _check_roi_align(("input", "rois", "output"), input, rois, output, size, pool_mode)
    _check_rois(rois, input.shape[0], aligned)
    tensors = _for_torchvision("roi_align", input, rois)
    output.copy_(torchvision.ops.roi_align(*tensors, size, spatial_scale, sampling_ratio, aligned))


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    """Adds to ``grad_input``."""
    size = (aligned_height, aligned_width)
    names = ("grad_input", "rois", "grad_output")
    _check_roi_align(names, grad_input, rois, grad_output, size, pool_mode)
    _check_rois(rois, grad_input.shape[0], aligned)
    tensors = _for_torchvision("_roi_align_backward", grad_output, rois)
    found = torch.ops.torchvision._roi_align_backward(
        *tensors, spatial_scale, *size, *grad_input.shape, sampling_ratio, aligned
    )
    grad_input.add_(found.to(grad_input.device))


def _check_roi_align(
    names: tuple[str, str, str],
    maps: Tensor,
    rois: Tensor,
    pooled: Tensor,
    size: tuple[int, int],
    pool_mode: int,
) -> None:
    if pool_mode != _AVERAGE:
        raise unsupported("mmcv's roi_align with pool_mode='max'")
    check_tensors(names, (maps, rois, pooled))
    check_rank(names[0], maps, "[batch, channels, height, width]")
    with untraced():
        if rois.shape[1:] != (5,):
            raise RuntimeError(f"rois must have shape [count, 5], got {tuple(rois.shape)}")
        shape = (rois.shape[0], maps.shape[1], *as_pair("the output size", size, 1))
    check_like(names[2], pooled, maps, shape)


def _check_rois(rois: Tensor, images: int, aligned: bool) -> None:
    """With a wrong index or a NaN, torchvision would read and write outside the maps."""
    if not is_plain_eager((rois,)):
        return
    valid = rois.isfinite().all(dim=1) & (rois[:, 0] >= 0) & (rois[:, 0] < images)
    if aligned and rois.device.type == "cpu":  # the only case in which mmcv refuses a reversed box
        valid &= (rois[:, 3:] >= rois[:, 1:3]).all(dim=1)
    if not valid.all():
        raise RuntimeError(
            f"rois has the row {rois[~valid][0].tolist()}, expected an image index below {images} "
            f"and four finite coordinates: left, top, right, bottom"
        )


def _for_torchvision(operator: str, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """One dtype of float32 or better, and on the CPU if the device lacks the kernel."""
    device, dtype = first.device, working_dtype(torch.promote_types(first.dtype, second.dtype))
    if not is_compiling() and not stock.has_kernel(operator, dispatch_key(device.type)):
        device = torch.device("cpu")
    return first.to(device, dtype), second.to(device, dtype)
