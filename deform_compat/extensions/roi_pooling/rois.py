"""What every RoI operator needs of its maps and boxes, so that no read leaves the maps."""

import math

import torch
from torch import Tensor

from deform_compat.core.arguments import MOST_POINTS, Sizes, as_int, check_dtypes, check_rank
from deform_compat.core.dtypes import working_dtype
from deform_compat.core.tensor_kinds import is_ordinary_eager
from deform_compat.core.torch_state import untraced

_MOST_COORDINATE = 2**30  # In the maps' pixels.
_MOST_SAMPLES = 2**26  # In one box. That is one for each pixel of 8192 x 8192.


def check_rois(
    maps: Tensor, rois: Tensor, size: Sizes, scale: float, ratio: int, ordered: bool = False
) -> None:
    """Raises an error that says what is wrong, if anything is.

    Args:
        size: the rows and columns of bins in each box.
        scale: from a box's coordinates to the maps' pixels.
        ratio: the samples on a bin's side. With 0 or less, there is one for each pixel.
        ordered: whether to refuse a box that ends before it begins.
    """
    check_rank("input", maps, "[batch, channels, height, width]")
    check_dtypes(("input",), (maps,))
    as_int("the samples on a bin's side", ratio, -MOST_POINTS, MOST_POINTS)
    if not 0 <= scale < math.inf:
        raise RuntimeError(f"spatial_scale must be finite and not negative, got {scale}")
    with untraced():
        if rois.shape[1:] != (5,):
            raise RuntimeError(f"rois must have shape [count, 5], got {tuple(rois.shape)}")
        if rois.shape[0] > 0 and 0 in maps.shape[2:]:
            raise RuntimeError(f"input has shape {tuple(maps.shape)}, so it has no pixel to pool")
    if is_ordinary_eager((rois,)):  # Otherwise its values cannot be read.
        _check_values(rois, maps.shape[0], size, scale, ratio, ordered)


def _check_values(
    rois: Tensor, images: int, size: Sizes, scale: float, ratio: int, ordered: bool
) -> None:
    rois = rois.detach().to(working_dtype(rois.dtype))
    corners = rois[:, 1:] * scale
    sides = corners[:, 2:] - corners[:, :2]
    is_valid = (corners.abs() <= _MOST_COORDINATE).all(dim=1)
    is_valid &= (rois[:, 0] >= 0) & (rois[:, 0] < images)
    if ordered:
        is_valid &= (sides >= 0).all(dim=1)
    is_affordable = _count_samples(sides, size, ratio) <= _MOST_SAMPLES
    if (is_valid & is_affordable).all():  # A good call waits for its device only once.
        return
    if not is_valid.all():
        raise RuntimeError(
            f"rois has the row {rois[~is_valid][0].tolist()}, expected an image index below "
            f"{images} and four finite coordinates: left, top, right, bottom"
        )
    raise RuntimeError(
        f"rois has the row {rois[~is_affordable][0].tolist()}, which needs more than "
        f"{_MOST_SAMPLES} samples. Check the box, spatial_scale, the output size and the sampling "
        f"ratio."
    )


def _count_samples(sides: Tensor, size: Sizes, ratio: int) -> Tensor:
    """For each box, whose ``sides`` are (width, height) in pixels."""
    rows, columns = size
    if ratio <= 0:
        grid = (sides.abs() / sides.new_tensor((columns, rows))).ceil().clamp(min=1)
    else:
        grid = torch.full_like(sides, ratio)
    return grid[:, 0] * grid[:, 1] * (rows * columns)
