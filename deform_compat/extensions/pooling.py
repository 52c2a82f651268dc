"""Deformable RoI pooling as mmcv and DCNv2 ask for it."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from deform_compat.core.arguments import check_like
from deform_compat.extensions.adapters import Named, Row, unless_empty
from deform_compat.extensions.roi_pooling import layouts

_PSROI = (
    "no_trans spatial_scale output_dim group_size pooled_size part_size sample_per_part trans_std"
)


def mmcv_forward(given: Named) -> None:
    """Overwrites ``output``."""
    result, _ = layouts.pool(*_mmcv(given))
    check_like("output", given["output"], result)
    given["output"].copy_(result)


def mmcv_backward(given: Named) -> None:
    """Adds to ``grad_input``, and to ``grad_offset`` if there is an offset."""
    found = dict(zip(("input", "offset"), layouts.gradients(*_mmcv(given), given["grad_output"])))
    for name, gradient in found.items():  # mmcv makes both buffers in the output's dtype
        check_like(f"grad_{name}", given[f"grad_{name}"], given["input"], gradient.shape)
    for name, gradient in found.items():
        given[f"grad_{name}"].add_(gradient)


def _mmcv(given: Named) -> tuple[layouts.Lay, Tensor, Tensor, Tensor | None]:
    lay = partial(layouts.aligned, given)
    return lay, given["input"], given["rois"], unless_empty(given["offset"])


def psroi_forward(given: Named) -> tuple[Tensor, Tensor]:
    return layouts.pool(*_psroi(given))


def _psroi_backward(given: Named) -> tuple[Any, ...]:
    found = layouts.gradients(*_psroi(given), given["grad_output"])
    return (*found, torch.zeros_like(given["offset"])) if given["no_trans"] else found


def _into_buffers(given: Named) -> None:
    """The forward overwrites them, and the backward adds to them."""
    if "output" in given:
        write, results = "copy_", dict(zip(("output", "count"), psroi_forward(given)))
    else:
        write, results = "add_", dict(zip(("grad_input", "grad_offset"), _psroi_backward(given)))
    for name, result in results.items():
        check_like(name, given[name], result)
    for name, result in results.items():
        getattr(given[name], write)(result)


def _psroi(given: Named) -> tuple[layouts.Lay, Tensor, Tensor, Tensor | None]:
    lay = partial(layouts.position_sensitive, given)
    return lay, given["input"], given["rois"], None if given["no_trans"] else given["offset"]


PSROI_FORWARD: Row = (psroi_forward, f"input rois offset {_PSROI}")
PSROI_BACKWARD: Row = (_psroi_backward, f"grad_output input rois offset count {_PSROI}")
# mmdet 1.x's.
_WITH_BUFFERS = f"grad_output input rois offset count grad_input grad_offset {_PSROI}"
BUFFERED: dict[str, Row] = {
    "deform_psroi_pooling_forward": (_into_buffers, f"input rois offset output count {_PSROI}"),
    "deform_psroi_pooling_backward": (_into_buffers, _WITH_BUFFERS),
}
