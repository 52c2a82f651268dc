"""The name and the attributes of the node for a layer. cpu/onnxruntime/ reads both."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Union

import torch

from deform_compat.operators.aggregate import AGGREGATE
from deform_compat.operators.aggregate.call import AggregateOptions, count_taps, window_of
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.attention.call import AttentionOptions
from deform_compat.operators.base import AnyOperator, Options

DOMAIN = "deform_compat"
# A file outlives this release. So if a node's meaning ever changes, it gets a new name.
VERSION = 1

_NAMES = {ATTENTION.name: "DeformAttention", AGGREGATE.name: "DeformAggregate"}

Attribute = Union[int, float, list[int]]


class Layer(NamedTuple):
    """All that a function's body depends on. Layers that are equal share a function."""

    operator: AnyOperator
    options: Options
    groups: int  # In attention, these are the heads.
    group_channels: int
    is_float64: bool

    def attributes(self) -> dict[str, Attribute]:
        options = self.options
        if isinstance(options, AttentionOptions):
            return {
                "heads": self.groups,
                "head_channels": self.group_channels,
                "points": list(options.points or ()),
                "skips_nan": int(options.skips_nan),
            }
        assert isinstance(options, AggregateOptions)
        window = window_of(options)
        return {
            "groups": self.groups,
            "group_channels": self.group_channels,
            "kernel_shape": list(window.kernel),
            "strides": list(window.stride),
            "pads": list(window.padding),
            "dilations": list(window.dilation),
            "offset_scale": float(options.offset_scale),
            "remove_center": int(options.remove_center),
        }

    def suits_the_kernel(self) -> bool:
        from deform_compat.cpu.library import too_large  # patch() imports this file, but not that.

        options = self.options
        if isinstance(options, AttentionOptions):
            taps = sum(options.points or ())
        else:
            assert isinstance(options, AggregateOptions)
            taps = count_taps(window_of(options).kernel, options.remove_center)
        channels = self.groups * self.group_channels
        return not self.is_float64 and not too_large(pixels=0, channels=channels, taps=taps)


def layer_of(
    operator: AnyOperator, options: Options, shape: Sequence[object], dtype: torch.dtype
) -> Layer:
    """``shape`` and ``dtype`` are those of the tensor that is sampled."""
    is_float64 = dtype == torch.float64
    if isinstance(options, AggregateOptions):
        group_channels = _fixed(shape[3]) // options.groups
        return Layer(operator, options, options.groups, group_channels, is_float64)
    return Layer(operator, options, _fixed(shape[2]), _fixed(shape[3]), is_float64)


def _fixed(size: object) -> int:
    if not isinstance(size, int):
        raise RuntimeError(
            "as_functions() needs each layer's channels and heads to be fixed, but they are "
            "dynamic in this export. Keep them out of dynamic_shapes."
        )
    return size


class Names:
    """Numbers the different layers of one file, as DeformAttention_0, DeformAttention_1 and so on.

    The library knows the first 32 names of each operator. A node with any other name runs its body.
    So a layer that does not suit the kernel gets a name such as PlainDeformAttention_0.
    """

    def __init__(self) -> None:
        self.layers: dict[str, Layer] = {}

    def name_of(self, layer: Layer) -> str:
        stem = f"{'' if layer.suits_the_kernel() else 'Plain'}{_NAMES[layer.operator.name]}_"
        taken = [name for name in self.layers if name.startswith(stem)]
        for name in taken:
            if self.layers[name] == layer:
                return name
        name = f"{stem}{len(taken)}"
        self.layers[name] = layer
        return name
