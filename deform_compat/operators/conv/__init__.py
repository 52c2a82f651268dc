"""``deform_conv2d``, and its kin in one and three dimensions."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from deform_compat.operators.base import Crop, Operator, Role, in_float64
from deform_compat.operators.bilinear import near_whole_pixels
from deform_compat.operators.conv import samples
from deform_compat.operators.conv.call import ConvCall, validate
from deform_compat.operators.conv.decomposition import decomposition
from deform_compat.operators.conv.limits import check_limits
from deform_compat.operators.conv.normalize import normalize
from deform_compat.operators.conv.planar import Volume
from deform_compat.operators.conv.reference import reference, tap_positions
from deform_compat.operators.crops import window_crops
from deform_compat.settings import state


def _free_axes(image: str, output: str) -> dict[str, dict[int, str]]:
    def axes(labels: str) -> dict[int, str]:
        return {-len(labels.split()) - 2: "batch", **dict(zip((-1, -2, -3), labels.split()[::-1]))}

    return {"input": axes(image), "offset": axes(output), "mask": axes(output)}


class Conv(Operator[ConvCall]):
    name, short_name = "deform_conv2d", "conv"
    rank = 2
    roles: ClassVar = {
        "input": Role.DATA,
        "offset": Role.COORDINATE,
        "weight": Role.DATA,
        "bias": Role.DATA,
        "mask": Role.COORDINATE,
    }
    optional, factors = ("bias", "mask"), ("input offset mask", "weight")
    options: ClassVar = {
        **dict.fromkeys(("stride", "padding", "dilation"), "SymInt[]"),
        **dict.fromkeys(("zero_edge", "fast"), "bool"),
    }
    free_axes = _free_axes("height width", "rows columns")
    cases = samples.CASES
    typical = cases["64 channels"]

    reference = staticmethod(reference)
    decomposition = staticmethod(decomposition)

    def validate(self, tensors: Any, options: Any, sizes: bool = True) -> ConvCall:
        return validate(tensors, options, sizes, self.rank)

    def check_limits(self, tensors: Any, options: Any) -> None:
        check_limits(tensors, options, self.rank)

    def normalize(self, tensors: Any, options: Any, validate: Any) -> tuple[ConvCall, Any]:
        return normalize(tensors, options, validate, self.rank)

    def sample(self, **options: Any) -> ConvCall:
        return samples.random_conv(rank=self.rank, **options)

    def options_of(self, call: ConvCall) -> tuple[Any, ...]:
        _, stride, padding, dilation = call.window
        return stride, padding, dilation, call.zero_edge, call.fast

    def bind(self, named: Mapping[str, Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        fast = state.settings.fast or self.rank != 2  # only there are torchvision's bits to keep
        return super().bind({"zero_edge": False, "fast": fast, **named})

    def flops(self, call: ConvCall) -> int:
        return 2 * math.prod(call.output_shape) * math.prod(call.weight.shape[1:])  # as conv2d's

    def kinks(self, call: ConvCall, distance: float) -> dict[str, Tensor]:
        call = in_float64(call)
        return {"offset": near_whole_pixels(tap_positions(call), call.offset, distance)}

    def crops(self, call: ConvCall) -> list[Crop]:
        return window_crops(call, 1, tap_positions)


class Conv1d(Conv):
    name, short_name = "deform_conv1d", "conv1d"
    rank, free_axes = 1, _free_axes("width", "columns")
    cases, typical = samples.LINE_CASES, {}


class Conv3d(Conv):
    name, short_name = "deform_conv3d", "conv3d"
    rank, free_axes = 3, _free_axes("depth height width", "slices rows columns")
    cases, typical = samples.VOLUME_CASES, {"kernel": 2, "padding": 0}

    def extent(self, call: ConvCall) -> float:
        return Volume(call).longest_offset()


CONV, CONV1D, CONV3D = Conv(), Conv1d(), Conv3d()
