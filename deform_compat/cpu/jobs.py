"""The structures that the kernel reads. kernel/job.h has the same fields, and describes them."""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch import Tensor

_STORAGE_TYPES = {torch.float16: 1, torch.bfloat16: 2}


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Stored(ctypes.Structure):
    _fields_ = _fields(ctypes.c_void_p, "data") + _fields(ctypes.c_int64, "type")


class _Maps(_Stored):
    _fields_ = _fields(ctypes.c_int64, "image_step channel_step pixel_step")


class Job(ctypes.Structure):
    _fields_ = (("run_on_pool", ctypes.c_void_p), *_fields(ctypes.c_int64, "threads first_item"))

    def __init__(self, **numbers: Any) -> None:
        super().__init__(**numbers)
        self._alive: dict[str, Tensor | None] = {}

    def copy(self) -> Any:
        """With the same numbers, which are slow to set."""
        twin = type(self).from_buffer_copy(self)
        twin._alive = dict(self._alive)
        return twin

    def point_at(self, **tensors: Tensor | None) -> None:
        """The job keeps each tensor alive until that field is set again."""
        self._alive.update(tensors)
        for name, tensor in tensors.items():
            field = getattr(self, name)
            if not isinstance(field, _Stored):
                setattr(self, name, None if tensor is None else tensor.data_ptr())
            elif tensor is None:
                field.data = None
            else:
                field.data, field.type = tensor.data_ptr(), _STORAGE_TYPES.get(tensor.dtype, 0)
                if isinstance(field, _Maps):
                    steps = map_steps(tensor)
                    assert steps is not None
                    field.image_step, field.channel_step, field.pixel_step = steps


def map_steps(maps: Tensor) -> tuple[int, int, int] | None:
    """Between images, channels and pixels. None if the kernel cannot read it where it lies."""
    (_, channels, height, width), (image, channel, row, column) = maps.shape, maps.stride()
    if not height * width:  # torch calls any strides contiguous then, and nothing is read
        return 0, 0, 1
    pixel = column if width > 1 else row if height > 1 else 1
    if height > 1 and row != width * pixel:
        return None
    return (image, channel, pixel) if pixel == 1 or channel == 1 or channels == 1 else None


class ConvJob(Job):
    _fields_ = (
        *_fields(
            ctypes.c_int64,
            "images channels height width out_height out_width outputs groups offset_groups "
            "kernel_height kernel_width stride_y stride_x pad_y pad_x dilation_y dilation_x "
            "taps zero_edge copies chunk tile pixel_parts output_parts tail method group_parts "
            "cuts tiles_at_once",
        ),
        *_fields(_Maps, "input offset mask grad weight"),
        *_fields(_Stored, "bias output grad_input grad_offset grad_mask grad_weight"),
        *_fields(ctypes.c_void_p, "table grad_table packed_weight packed_grad_weight deferred"),
    )


class GatherJob(Job):
    _fields_ = (
        *_fields(
            ctypes.c_int64,
            "images pixels queries heads depth taps "
            "windowed out_width origin_y origin_x stride_y stride_x whole_scale skips_nan",
        ),
        ("scale", ctypes.c_double),
        *_fields(ctypes.c_int64, "query_parts head_parts bands"),
        *_fields(ctypes.c_void_p, "tap_table band_table reach"),
        *_fields(_Stored, "value positions weights grad output grad_positions grad_weights"),
        ("grad_value", ctypes.c_void_p),
    )


JOB_BYTES = ctypes.sizeof(ConvJob) + ctypes.sizeof(GatherJob)
