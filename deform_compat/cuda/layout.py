"""Puts tensors in the memory layout that the kernels read."""

from __future__ import annotations

from torch import Tensor

_VECTOR_BYTES = 16


def vector_loadable(tensor: Tensor) -> Tensor:
    """The tensor, contiguous and aligned for vector loads. It is copied only if it must be."""
    tensor = tensor.contiguous()
    is_aligned = tensor.data_ptr() % _VECTOR_BYTES == 0
    return tensor if is_aligned else tensor.clone()


def channels_last(tensor: Tensor) -> Tensor:
    """From [N, C, H, W] to a vector-loadable [N, H, W, C]."""
    return vector_loadable(tensor.permute(0, 2, 3, 1))


def outputs_last(weight: Tensor) -> Tensor:
    """From [O, C, kh, kw] to a vector-loadable [kh, kw, C, O]."""
    return vector_loadable(weight.permute(2, 3, 1, 0))


def channels_first(tensor: Tensor) -> Tensor:
    """From [N, H, W, C] to a view of it as [N, C, H, W]."""
    return tensor.permute(0, 3, 1, 2)


def contiguous_if_given(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
