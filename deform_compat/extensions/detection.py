"""mmcv's ``nms`` and ``roi_align`` entry points, on torchvision's operators."""

from typing import Any

import torch
from torch import Tensor

from deform_compat.core.arguments import as_pair, check_like, check_rank, check_tensors
from deform_compat.core.dtypes import working_dtype
from deform_compat.core.torch_dispatcher import dispatch_key
from deform_compat.core.torch_state import is_compiling, is_plain_eager, untraced
from deform_compat.extensions.adapters import Named, unsupported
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


def roi_align_forward(given: Named) -> None:
    """Overwrites ``output``."""
    import torchvision

    size, (scale, ratio, aligned) = _check_roi_align(given, "input", "output")
    tensors = _for_torchvision("roi_align", given["input"], given["rois"])
    given["output"].copy_(torchvision.ops.roi_align(*tensors, size, scale, ratio, aligned))


def roi_align_backward(given: Named) -> None:
    """Adds to ``grad_input``."""
    size, (scale, *rest) = _check_roi_align(given, "grad_input", "grad_output")
    tensors = _for_torchvision("_roi_align_backward", given["grad_output"], given["rois"])
    total = given["grad_input"]
    found = torch.ops.torchvision._roi_align_backward(*tensors, scale, *size, *total.shape, *rest)
    total.add_(found.to(total.device))


def _check_roi_align(given: Named, maps_name: str, pooled_name: str) -> tuple[Any, list[Any]]:
    """Gives the output's size, and torchvision's other options."""
    names, size = (
        (maps_name, "rois", pooled_name),
        (given["aligned_height"], given["aligned_width"]),
    )
    maps, rois, pooled = [given[name] for name in names]
    if given["pool_mode"] != _AVERAGE:
        raise unsupported("mmcv's roi_align with pool_mode='max'")
    check_tensors(names, (maps, rois, pooled))
    check_rank(names[0], maps, "[batch, channels, height, width]")
    with untraced():
        if rois.shape[1:] != (5,):
            raise RuntimeError(f"rois must have shape [count, 5], got {tuple(rois.shape)}")
        shape = (rois.shape[0], maps.shape[1], *as_pair("the output size", size, 1))
    check_like(names[2], pooled, maps, shape)
    _check_rois(rois, maps.shape[0], given["aligned"])
    return size, [given[name] for name in ("spatial_scale", "sampling_ratio", "aligned")]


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
