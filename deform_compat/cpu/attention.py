"""The cpu back end's attention: a gather whose taps are the points of each level."""

from deform_compat.cpu.gather import GatherBackend, GatherNames
from deform_compat.cpu.gather_plan import Level, Shape, Tap
from deform_compat.operators.attention.call import AttentionCall
from deform_compat.operators.attention.levels import read_levels

_POINT = Tap(y=0, x=0)  # A point lies wherever its location says.


class CpuAttention(GatherBackend[AttentionCall]):
    names = GatherNames(value="value", positions="locations", weights="weights")

    def taps_of(self, call: AttentionCall) -> int:
        return sum(call.points)

    def shape_of(self, call: AttentionCall) -> Shape:
        # This checks the sizes against the value, so the kernel never sees wrong ones.
        sizes = read_levels(call.spatial_shapes, call.value)
        levels = [
            Level(height, width, taps=(_POINT,) * points)
            for (height, width), points in zip(sizes, call.points)
        ]
        return Shape(
            queries=call.locations.shape[1],
            heads=call.value.shape[2],
            head_channels=call.value.shape[3],
            levels=tuple(levels),
            skips_nan=call.skips_nan,
        )


BACKEND = CpuAttention()
