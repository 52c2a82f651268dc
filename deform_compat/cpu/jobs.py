"""The structures that the kernel reads. kernel/job.h has the same fields, and describes them."""

from __future__ import annotations

import ctypes
from typing import Any

from torch import Tensor

from deform_compat.operators.window import WindowCall


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Job(ctypes.Structure):
    _fields_ = (
        *_fields(ctypes.c_void_p, "run_on_pool"),
        *_fields(
            ctypes.c_int64,
            "threads first_item images channels height width out_height out_width offset_groups "
            "kernel_height kernel_width stride_y stride_x pad_y pad_x dilation_y dilation_x "
            "taps zero_edge pixel_parts",
        ),
        *_fields(ctypes.c_void_p, "input offset mask grad output grad_input grad_offset grad_mask"),
    )

    def __init__(self, call: WindowCall, channels: int, offset_groups: int) -> None:
        super().__init__()
        self.channels, self.offset_groups = channels, offset_groups
        self.height, self.width = call.image_size
        self.out_height, self.out_width = call.output_size
        self.kernel_height, self.kernel_width = call.window.kernel
        self.stride_y, self.stride_x = call.window.stride
        self.pad_y, self.pad_x = call.window.padding
        self.dilation_y, self.dilation_x = call.window.dilation
        self.taps, self.zero_edge = call.taps, call.zero_edge
        self._alive: dict[str, Tensor | None] = {}

    def point_at(self, **tensors: Tensor | None) -> None:
        """The job keeps each tensor alive until that field is set again."""
        self._alive.update(tensors)
        for name, tensor in tensors.items():
            setattr(self, name, None if tensor is None else tensor.data_ptr())


class ConvJob(Job):
    _fields_ = (
        *_fields(
            ctypes.c_int64,
            "outputs groups image_step channel_step row_step column_step "
            "chunk tile output_parts tail group_parts cuts",
        ),
        *_fields(
            ctypes.c_void_p,
            "weight bias table grad_table packed_weight packed_grad_weight grad_weight",
        ),
    )


class AggregateJob(Job):
    _fields_ = (
        *_fields(ctypes.c_int64, "plane_parts remove_center"),
        ("offset_scale", ctypes.c_double),
    )


JOB_BYTES = ctypes.sizeof(ConvJob) + ctypes.sizeof(AggregateJob)
