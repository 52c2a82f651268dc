"""Detectors' focal loss, and their ``nms`` and RoI operators on torchvision's."""

from typing import Any

import torch
from torch import Tensor

from deform_compat.core import arguments
from deform_compat.core.arguments import Sizes, as_int, as_sizes, check_like, check_tensors
from deform_compat.core.dtypes import working_dtype
from deform_compat.core.torch_dispatcher import dispatch_key
from deform_compat.core.torch_state import is_compiling, private_autograd, untraced
from deform_compat.extensions import focal_loss as focal
from deform_compat.extensions.adapters import Named, unless_empty, unsupported
from deform_compat.extensions.roi_pooling.rois import check_rois
from deform_compat.native import torchvision_op

_AVERAGE = 1  # mmcv's pool_mode
_UNALIGNED = {"pool_mode": _AVERAGE, "aligned": False}
_SIZES = ("batch", "channels", "height", "width")
_MOST_ELEMENTS = 2**31 - 1  # torchvision indexes with an int


def focal_loss(given: Named) -> None:
    """Overwrites ``output`` with the loss, or ``grad_input`` with its slope."""
    term, name = (focal.loss, "output") if "output" in given else (focal.slope, "grad_input")
    tensors = given["input"], given["target"], unless_empty(given["weight"])
    focal.check(*tensors)
    check_like(name, given[name], given["input"])
    focal.write(term, given[name], tensors, given["gamma"], given["alpha"])


def focal_from_one(given: Named) -> Tensor:
    """maskrcnn-benchmark's classes begin at 1, and a row with a negative one is ignored."""
    target, result = given["target"].long(), torch.empty_like(given["input"])
    name = "grad_input" if "grad_output" in given else "output"
    focal_loss({**given, "target": target - 1, "weight": None, name: result})
    return result.masked_fill_((target < 0).unsqueeze(1), 0).mul_(given.get("grad_output", 1))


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


def unaligned_forward(given: Named) -> Tensor:
    """maskrcnn-benchmark's ``roi_align``."""
    size = (len(given["rois"]), given["input"].shape[1], *_pooled_size(given))
    output: Tensor = given["input"].new_empty(size)
    roi_align_forward({**given, **_UNALIGNED, "output": output})
    return output


def unaligned_backward(given: Named) -> Tensor:
    total: Tensor = given["grad_output"].new_zeros([given[name] for name in _SIZES])
    roi_align_backward({**given, **_UNALIGNED, "grad_input": total})
    return total


def roi_pool_forward(given: Named) -> tuple[Tensor, Tensor]:
    """With the place of each maximum."""
    maps, scale, size = given["input"], given["spatial_scale"], _pooled_size(given)
    check_tensors(("input", "rois"), (maps, given["rois"]))
    check_rois(maps, given["rois"], size, scale, ratio=1)
    tensors = _for_torchvision("roi_pool", maps, given["rois"])
    output, places = torch.ops.torchvision.roi_pool(*tensors, scale, *size)
    return output.to(maps), places.to(maps.device)


def roi_pool_backward(given: Named) -> Tensor:
    """It finds the maxima again, since their places would become addresses unchecked."""
    with private_autograd():
        maps = given["input"].detach().requires_grad_()
        output, _ = roi_pool_forward({**given, "input": maps})
        gradient: Tensor = torch.autograd.grad(output, maps, given["grad_output"])[0]
        return gradient


def _pooled_size(given: Named) -> Sizes:
    size = given["aligned_height"], given["aligned_width"]
    return as_sizes("the output size", size, 1, arguments.MOST_POINTS)


def _check_roi_align(given: Named, maps_name: str, pooled_name: str) -> tuple[Any, list[Any]]:
    """Gives the output's size, and torchvision's other options."""
    names = maps_name, "rois", pooled_name
    size = given["aligned_height"], given["aligned_width"]
    maps, rois, pooled = [given[name] for name in names]
    if given["pool_mode"] != _AVERAGE:
        raise unsupported("mmcv's roi_align with pool_mode='max'")
    check_tensors(names, (maps, rois, pooled))
    scale, ratio, aligned = given["spatial_scale"], given["sampling_ratio"], given["aligned"]
    with untraced():
        pair = _pooled_size(given)
    # mmcv refuses a reversed box only on a CPU.
    check_rois(maps, rois, pair, scale, ratio, ordered=aligned and rois.is_cpu)
    with untraced():
        check_like(pooled_name, pooled, maps, (rois.shape[0], maps.shape[1], *pair))
        for name, tensor in zip(names, (maps, rois, pooled)):
            as_int(f"the number of elements in {name}", tensor.numel(), 0, _MOST_ELEMENTS)
    return size, [scale, ratio, aligned]


def _for_torchvision(operator: str, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """One dtype of float32 or better, and on the CPU if the device lacks the kernel."""
    device, dtype = first.device, working_dtype(torch.promote_types(first.dtype, second.dtype))
    if not is_compiling() and not torchvision_op.has_kernel(operator, dispatch_key(device.type)):
        device = torch.device("cpu")
    return first.to(device, dtype), second.to(device, dtype)
