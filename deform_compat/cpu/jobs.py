"""The jobs that the kernel reads. kernel/job.h has the same fields in order, and describes them."""

from __future__ import annotations

import ctypes
from ctypes import c_double, c_int64, c_void_p
from typing import ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

JobT = TypeVar("JobT", bound="Job")
_Fields = tuple[tuple[str, type], ...]  # A subclass's fields follow those of its base.

# These are the values of StorageType in kernel/storage.h.
_ARITHMETIC_TYPE = 0
_HALF_TYPES = {torch.float16: 1, torch.bfloat16: 2}


class _Stored(ctypes.Structure):
    _fields_: ClassVar[_Fields] = (("data", c_void_p), ("type", c_int64))


class _Maps(_Stored):
    _fields_ = (("image_step", c_int64), ("channel_step", c_int64), ("pixel_step", c_int64))


class MapSteps(NamedTuple):
    """The strides of a tensor that is seen as [image][channel][pixel]."""

    image: int
    channel: int
    pixel: int


def map_steps(maps: Tensor) -> MapSteps | None:
    """None means that the kernel cannot read the tensor where it lies."""
    _, channels, *sides = maps.shape
    image_step, channel_step, *side_steps = maps.stride()
    if 0 in sides:  # torch calls any strides contiguous then, and nothing is read.
        return MapSteps(image=0, channel=0, pixel=1)

    pixel_step = 1
    pixels = 1  # In the axes after the current one.
    for length, step in zip(reversed(sides), reversed(side_steps)):
        if length == 1:
            continue  # Such an axis may have any stride.
        if pixels == 1:
            pixel_step = step
        elif step != pixels * pixel_step:
            return None
        pixels *= length
    if pixel_step == 1 or channel_step == 1 or channels == 1:
        return MapSteps(image_step, channel_step, pixel_step)
    return None


class Job(ctypes.Structure):
    _fields_: ClassVar[_Fields] = (
        ("pool_entry", c_void_p),
        ("threads", c_int64),
        ("first_item", c_int64),
    )

    def __init__(self, **numbers: float) -> None:
        super().__init__(**numbers)
        self.tensors: dict[str, Tensor | None] = {}  # What each field points at.

    def copy(self: JobT) -> JobT:
        """This is quicker than setting the same numbers in a new job."""
        twin = type(self).from_buffer_copy(self)
        twin.tensors = dict(self.tensors)
        return twin

    def point_at(self, **tensors: Tensor | None) -> None:
        """Sets the fields of these names. The job keeps each tensor alive until the next one."""
        self.tensors.update(tensors)
        for name, tensor in tensors.items():
            field = getattr(self, name)
            if not isinstance(field, _Stored):
                setattr(self, name, None if tensor is None else tensor.data_ptr())
            elif tensor is None:
                field.data = None
            else:
                field.data = tensor.data_ptr()
                field.type = _HALF_TYPES.get(tensor.dtype, _ARITHMETIC_TYPE)
                if isinstance(field, _Maps):
                    steps = map_steps(tensor)
                    assert steps is not None
                    field.image_step, field.channel_step, field.pixel_step = steps


class WindowAxis(ctypes.Structure):
    _fields_ = (
        ("length", c_int64),
        ("out_length", c_int64),
        ("kernel", c_int64),
        ("stride", c_int64),
        ("padding", c_int64),
        ("dilation", c_int64),
    )


class ConvJob(Job):
    _fields_ = (
        # The layer.
        ("images", c_int64),
        ("channels", c_int64),
        ("outputs", c_int64),
        ("groups", c_int64),
        ("offset_groups", c_int64),
        ("rank", c_int64),
        ("z", WindowAxis),
        ("y", WindowAxis),
        ("x", WindowAxis),
        ("taps", c_int64),
        ("zero_edge", c_int64),
        # The plan.
        ("chunk_channels", c_int64),
        ("tile_pixels", c_int64),
        ("pixel_parts", c_int64),
        ("output_parts", c_int64),
        ("tail_pixels", c_int64),
        ("method", c_int64),
        ("group_parts", c_int64),
        ("cuts", c_int64),
        ("round_tiles", c_int64),
        # The tensors that are read where they lie.
        ("input", _Maps),
        ("offset", _Maps),
        ("mask", _Maps),
        ("grad_output", _Maps),
        ("weight", _Maps),
        # Contiguous tensors.
        ("bias", _Stored),
        ("output", _Stored),
        ("grad_input", _Stored),
        ("grad_offset", _Stored),
        ("grad_mask", _Stored),
        ("grad_weight", _Stored),
        # Buffers.
        ("table", c_void_p),
        ("grad_table", c_void_p),
        ("packed_weight", c_void_p),
        ("packed_grad_weight", c_void_p),
        ("item_states", c_void_p),
    )


class GatherJob(Job):
    _fields_ = (
        # The sizes.
        ("images", c_int64),
        ("pixels", c_int64),
        ("queries", c_int64),
        ("heads", c_int64),
        ("head_channels", c_int64),
        ("taps", c_int64),
        # Where the samples lie.
        ("windowed", c_int64),
        ("out_width", c_int64),
        ("origin_y", c_int64),
        ("origin_x", c_int64),
        ("stride_y", c_int64),
        ("stride_x", c_int64),
        ("whole_scale", c_int64),
        ("skips_nan", c_int64),
        ("scale", c_double),
        # The plan.
        ("query_parts", c_int64),
        ("head_parts", c_int64),
        ("bands", c_int64),
        ("tap_records", c_void_p),
        ("band_records", c_void_p),
        ("reaches", c_void_p),
        # Contiguous tensors.
        ("value", _Stored),
        ("positions", _Stored),
        ("weights", _Stored),
        ("grad_output", _Stored),
        ("output", _Stored),
        ("grad_positions", _Stored),
        ("grad_weights", _Stored),
        ("grad_value", c_void_p),
    )


JOB_BYTES = ctypes.sizeof(ConvJob) + ctypes.sizeof(GatherJob)
