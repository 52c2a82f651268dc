"""``deform_conv2d``, and its kin in one and three dimensions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from deform_compat.core.arguments import Sizes
from deform_compat.operators.base import Crop, Operator, Role, SampleOptions
from deform_compat.operators.bilinear import near_whole_pixels
from deform_compat.operators.calls import in_float64
from deform_compat.operators.conv import samples
from deform_compat.operators.conv.call import ConvCall, ConvOptions, ConvTensors, validate
from deform_compat.operators.conv.decomposition import decomposition
from deform_compat.operators.conv.limits import check_limits
from deform_compat.operators.conv.normalize import ConvEpilogue, normalize
from deform_compat.operators.conv.reference import reference, tap_positions
from deform_compat.operators.crops import window_crops
from deform_compat.settings import state


def _free_axes(image: Sequence[str], output: Sequence[str]) -> dict[str, dict[int, str]]:
    """The axes count from the end, since a tensor may come without its batch."""

    def axes(sides: Sequence[str]) -> dict[int, str]:
        rank = len(sides)
        batch_axis = -rank - 2  # The channels lie between the batch and the sides.
        return {batch_axis: "batch", **dict(zip(range(-rank, 0), sides))}

    return {"input": axes(image), "offset": axes(output), "mask": axes(output)}


class Conv(Operator[ConvTensors, ConvOptions, ConvCall]):
    name = "deform_conv2d"
    short_name = "conv"
    rank = 2  # The number of the image's axes.
    roles: ClassVar = {
        "input": Role.DATA,
        "offset": Role.COORDINATE,
        "weight": Role.DATA,
        "bias": Role.DATA,
        "mask": Role.COORDINATE,
    }
    option_schema: ClassVar = {
        "stride": "SymInt[]",
        "padding": "SymInt[]",
        "dilation": "SymInt[]",
        "zero_edge": "bool",
        "fast": "bool",
    }
    optional = ("bias", "mask")
    factors = ({"input", "offset", "mask"}, {"weight"})
    free_axes = _free_axes(image=["height", "width"], output=["rows", "columns"])
    cases = samples.CASES
    typical: ClassVar[SampleOptions] = samples.CASES["64 channels"]

    def bind(self, named: Mapping[str, Any]) -> tuple[ConvTensors, ConvOptions]:
        # Only in two dimensions are there bits of torchvision's to keep.
        fast = state.settings.fast or self.rank != 2
        return super().bind({"zero_edge": False, "fast": fast, **named})

    def recognises(self, named: Mapping[str, object]) -> bool:
        weight = named["weight"]
        return isinstance(weight, Tensor) and weight.dim() == self.rank + 2

    def is_fast(self, options: ConvOptions) -> bool:
        return options.fast

    def check_limits(self, tensors: ConvTensors, options: ConvOptions) -> None:
        check_limits(tensors, options, self.rank)

    def normalize(
        self, tensors: ConvTensors, options: ConvOptions
    ) -> tuple[ConvTensors, ConvOptions, ConvEpilogue | None]:
        return normalize(tensors, options, self.rank)

    def validate(self, tensors: ConvTensors, options: ConvOptions, sizes: bool = True) -> ConvCall:
        return validate(tensors, options, sizes, self.rank)

    def tensors_of(self, call: ConvCall) -> ConvTensors:
        return ConvTensors(call.input, call.offset, call.weight, call.bias, call.mask)

    def options_of(self, call: ConvCall) -> ConvOptions:
        window = call.window
        return ConvOptions(
            window.stride, window.padding, window.dilation, call.zero_edge, call.fast
        )

    def reference(self, call: ConvCall) -> Tensor:
        return reference(call)

    def decomposition(self, call: ConvCall) -> Tensor:
        return decomposition(call)

    def exported_decomposition(self, call: ConvCall) -> Tensor:
        # The output is the same, and torchvision's slope at the edge costs a second padded image.
        return decomposition(call._replace(zero_edge=True))

    def flops(self, call: ConvCall) -> int:
        """As torch counts those of ``conv2d``."""
        products_per_output = call.weight.shape[1] * call.taps
        return 2 * math.prod(call.output_shape) * products_per_output

    def kernel_size(self, call: ConvCall) -> Sizes:
        return call.window.kernel

    def image_size(self, call: ConvCall) -> Sizes:
        return call.image_size

    def sample(self, **options: Any) -> ConvCall:
        return samples.random_conv(rank=self.rank, **options)

    def kinks(self, call: ConvCall, distance: float) -> dict[str, Tensor]:
        call = in_float64(call)
        return {"offset": near_whole_pixels(tap_positions(call), call.offset, distance)}

    def crops(self, call: ConvCall) -> list[Crop]:
        return window_crops(call, channel_axis=1, taps=tap_positions)


class Conv1d(Conv):
    name = "deform_conv1d"
    short_name = "conv1d"
    rank = 1
    free_axes = _free_axes(image=["width"], output=["columns"])
    cases = samples.LINE_CASES
    typical: ClassVar[SampleOptions] = {}


class Conv3d(Conv):
    name = "deform_conv3d"
    short_name = "conv3d"
    rank = 3
    free_axes = _free_axes(image=["depth", "height", "width"], output=["slices", "rows", "columns"])
    cases = samples.VOLUME_CASES
    typical: ClassVar[SampleOptions] = samples.VOLUME_CASES["32 channels"]


CONV = Conv(ConvTensors, ConvOptions)
CONV1D = Conv1d(ConvTensors, ConvOptions, runs_on=CONV)
CONV3D = Conv3d(ConvTensors, ConvOptions, runs_on=CONV)
