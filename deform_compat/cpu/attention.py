"""The cpu back end's attention."""

from deform_compat.cpu import gather
from deform_compat.operators.attention.call import AttentionCall
from deform_compat.operators.attention.levels import read_levels


def shape_of(call: AttentionCall) -> gather.Shape:
    sizes = read_levels(call.spatial_shapes, call.value)  # so the kernel never sees wrong ones
    levels = [gather.Level(h, w, ((0, 0),) * count) for (h, w), count in zip(sizes, call.points)]
    _, _, heads, depth = call.value.shape
    fields = (("skips_nan", call.skips_nan),)
    return gather.Shape(call.locations.shape[1], heads, depth, tuple(levels), fields)


class CpuAttention(gather.GatherBackend[AttentionCall]):
    """A probe's verdict is kept by the back end's class, so each operator has its own."""


BACKEND = CpuAttention(shape_of)
