"""What every RoI operator needs of its maps and boxes, so that no read leaves the maps."""

import math

import torch
from torch import Tensor

from deform_compat.core.arguments import MOST_POINTS, Sizes, as_int, check_dtypes, check_rank
from deform_compat.core.dtypes import working_dtype
from deform_compat.core.torch_state import is_ordinary_eager, untraced

_MOST_COORDINATE = 2**30  # once scaled
_MOST_SAMPLES = 2**26  # in one box: one for each pixel of 8192 x 8192


def check_rois(
    maps: Tensor, rois: Tensor, size: Sizes, scale: float, ratio: int, ordered: bool = False
) -> None:
    """A bin has ``ratio`` samples a side, or one per pixel. ``ordered`` refuses a reversed box."""
    check_rank("input", maps, "[batch, channels, height, width]")
    check_dtypes(("input",), (maps,))
    as_int("the samples on a bin's side", ratio, -MOST_POINTS, MOST_POINTS)
    if not 0 <= scale < math.inf:
        raise RuntimeError(f"spatial_scale must be finite and not negative, got {scale}")
    with untraced():
        if rois.shape[1:] != (5,):
            raise RuntimeError(f"rois must have shape [count, 5], got {tuple(rois.shape)}")
        if rois.shape[0] and 0 in maps.shape[2:]:
            raise RuntimeError(f"input has shape {tuple(maps.shape)}, so it has no pixel to pool")
    if not is_ordinary_eager((rois,)):
        return
    rois = rois.detach().to(working_dtype(rois.dtype))
    corners = rois[:, 1:] * scale
    sides = corners[:, 2:] - corners[:, :2]
    valid = (corners.abs() <= _MOST_COORDINATE).all(dim=1)
    valid &= (rois[:, 0] >= 0) & (rois[:, 0] < maps.shape[0])
    if ordered:
        valid &= (sides >= 0).all(dim=1)
    grid = (sides.abs() / sides.new_tensor(size[::-1])).ceil().clamp(min=1)
    grid = grid if ratio <= 0 else torch.full_like(grid, ratio)
    affordable = grid[:, 0] * grid[:, 1] * (size[0] * size[1]) <= _MOST_SAMPLES
    if (valid & affordable).all():
        return
    if not valid.all():
        raise RuntimeError(
            f"rois has the row {rois[~valid][0].tolist()}, expected an image index below "
            f"{maps.shape[0]} and four finite coordinates: left, top, right, bottom"
        )
    raise RuntimeError(
        f"rois has the row {rois[~affordable][0].tolist()}, which needs more than {_MOST_SAMPLES} "
        f"samples. Check the box, spatial_scale, the output size and the sampling ratio."
    )
