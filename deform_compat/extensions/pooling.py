"""Deformable RoI pooling as mmcv and DCNv2 ask for it. roi_pooling/ computes it."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from deform_compat.core.arguments import check_like
from deform_compat.core.torch_state import overwrite, untraced
from deform_compat.extensions.roi_pooling import aligned, pool, position_sensitive
from deform_compat.extensions.roi_pooling.aligned import Aligned
from deform_compat.extensions.roi_pooling.layout import PoolTensors
from deform_compat.extensions.roi_pooling.pool import Pooled, PoolGradients
from deform_compat.extensions.roi_pooling.position_sensitive import PositionSensitive


def aligned_forward(tensors: PoolTensors, options: Aligned, output: Tensor) -> None:
    """Overwrites ``output``."""
    result = pool.forward(partial(aligned.lay_out, options), tensors).output
    with untraced():
        check_like("output", output, result)
    overwrite(output, result)


def aligned_backward(
    tensors: PoolTensors,
    options: Aligned,
    grad_output: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
) -> None:
    """Adds to ``grad_input``, and to ``grad_offset`` if there is an offset."""
    found = pool.backward(partial(aligned.lay_out, options), tensors, grad_output)
    check_like("grad_input", grad_input, tensors.input)
    if found.offset is not None:
        # mmcv makes this buffer in the input's dtype too.
        check_like("grad_offset", grad_offset, tensors.input, found.offset.shape)
        grad_offset.add_(found.offset)
    grad_input.add_(found.input)


def position_sensitive_forward(tensors: PoolTensors, options: PositionSensitive) -> Pooled:
    lay_out = partial(position_sensitive.lay_out, options)
    return pool.forward(lay_out, _without_an_unused_offset(tensors, options))


def position_sensitive_backward(
    tensors: PoolTensors, options: PositionSensitive, grad_output: Tensor
) -> PoolGradients:
    """An offset that goes unused gets zeros."""
    lay_out = partial(position_sensitive.lay_out, options)
    found = pool.backward(lay_out, _without_an_unused_offset(tensors, options), grad_output)
    if options.no_trans and tensors.offset is not None:
        return PoolGradients(found.input, offset=torch.zeros_like(tensors.offset))
    return found


def _without_an_unused_offset(tensors: PoolTensors, options: PositionSensitive) -> PoolTensors:
    if options.no_trans:
        return PoolTensors(tensors.input, tensors.rois, offset=None)
    return tensors
