"""The cpu back end's attention."""

from collections.abc import Sequence

from torch import Tensor

from deform_compat.cpu import gather, library
from deform_compat.operators.attention.call import AttentionCall
from deform_compat.operators.attention.levels import read_levels
from deform_compat.operators.backend import Backend
from deform_compat.operators.base import Tensors


class CpuAttention(Backend[AttentionCall]):
    name = "cpu"

    def reasons(self, call: AttentionCall) -> list[str]:
        _, pixels, heads, depth = call.value.shape
        return library.reasons(call) or library.too_large(pixels, heads * depth, sum(call.points))

    def forward(self, call: AttentionCall) -> Tensor:
        return gather.forward(shape_of(call), (call.value, *call[2:4]), call.output_shape)

    def backward(self, call: AttentionCall, grad: Tensor, wanted: Sequence[bool]) -> Tensors:
        tensors, wanted = (call.value, *call[2:4]), (wanted[0], *wanted[2:])
        value, *others = gather.backward(shape_of(call), tensors, grad, wanted)
        return value, None, *others


def shape_of(call: AttentionCall) -> gather.Shape:
    sizes = read_levels(call.spatial_shapes, call.value)  # so the kernel never sees wrong ones
    levels = [gather.Level(*size, ((0, 0),) * count) for size, count in zip(sizes, call.points)]
    _, _, heads, depth = call.value.shape
    fields = (("skips_nan", call.skips_nan),)
    return gather.Shape(call.locations.shape[1], heads, depth, tuple(levels), fields)


BACKEND = CpuAttention()
