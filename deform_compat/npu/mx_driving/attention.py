"""The mx_driving back end for ``deform_attention``."""

import functools
import math

import torch
from torch import Tensor

from deform_compat.checking.probe import probe
from deform_compat.npu import mx_driving
from deform_compat.npu.base import AscendBackend, over_limit
from deform_compat.operators.attention.call import AttentionCall
from deform_compat.operators.attention.decomposition import Geometry, geometry_of
from deform_compat.operators.attention.samples import Heads
from deform_compat.operators.backend import by_autograd
from deform_compat.operators.base import Gradients, Wanted

_FUNCTION = "multi_scale_deformable_attn"
# The kernel's manual has these limits. The kernel checks only the first two.
_MOST_POINTS = 64
_MOST_DEPTH = 256
_MOST_HEADS = 8
_DEPTH_STEP = 8
# These locations are outside even a level of one pixel.
_BEFORE_LEVEL = -1.0
_AFTER_LEVEL = 2.0


class MxDrivingAttention(AscendBackend[AttentionCall]):
    name = "mx_driving"

    def limits_exceeded(self, call: AttentionCall) -> list[str]:
        if missing := mx_driving.missing(_FUNCTION):
            return missing
        layer = Heads.of(call)
        reasons = []
        if call.value.dtype == torch.float64:
            reasons.append("it has no float64 kernel")
        if len(set(layer.points)) > 1:
            reasons.append(f"it needs as many points in every level, got {list(layer.points)}")
        if layer.depth % _DEPTH_STEP != 0:
            reasons.append(
                f"it needs a multiple of {_DEPTH_STEP} channels per head, got {layer.depth}"
            )
        reasons += over_limit("points in all levels", sum(layer.points), _MOST_POINTS)
        reasons += over_limit("channels per head", layer.depth, _MOST_DEPTH)
        reasons += over_limit("heads", layer.heads, _MOST_HEADS)
        return reasons

    def most_elements(self, call: AttentionCall) -> int:
        return max(call.value.numel(), call.locations.numel(), math.prod(call.output_shape))

    def failed_probes(self, call: AttentionCall) -> list[str]:
        """The probe has the call's own heads and points, since they choose among the kernels."""
        layer = Heads.of(call)
        device = call.value.device

        def tiny_calls() -> list[AttentionCall]:
            # So many queries give several to each of a chip's cores.
            on_every_core = layer.sample(device=device, queries=100)
            levels = [(2, 4)] * len(layer.points)
            on_whole_pixels = layer.sample(device=device, levels=levels, queries=None, whole=True)
            return [on_every_core, on_whole_pixels]

        return probe(
            self, device, key=layer, subject=layer, tiny_calls=tiny_calls, backward=call.training
        )

    def forward(self, call: AttentionCall) -> Tensor:
        levels = _levels(call)
        output = _attend(levels, _for_kernel(call)).add_(levels.poison)
        if not call.skips_nan:  # The kernel passes over the samples that should give NaN.
            poison = _nan_unless_finite(call)
            heads = call.value.shape[2]
            output.unflatten(2, (heads, -1)).add_(poison.unsqueeze(3))
        return output.to(call.value.dtype)

    def backward(self, call: AttentionCall, grad: Tensor, wanted: Wanted) -> Gradients:
        attend = functools.partial(_attend, _levels(call))
        return by_autograd(attend, _for_kernel(call), grad.float())


def _levels(call: AttentionCall) -> Geometry:
    """The levels' geometry. The kernel trusts it, so they are empty unless they fit the value."""
    # geometry_of gives an entry for each point, so each level is given one point.
    one_point_each = (1,) * len(call.points)
    return geometry_of(call._replace(points=one_point_each))


def _nan_unless_finite(call: AttentionCall) -> Tensor:
    """As [N, Q, heads]: 0 where a head's locations and weights are all finite, and else NaN."""
    # Zero times a number is NaN unless the number is finite.
    from_locations = (call.locations * 0).flatten(3).sum(dim=3)
    from_weights = (call.weights * 0).sum(dim=3)
    return from_locations + from_weights


def _for_kernel(call: AttentionCall) -> AttentionCall:
    """The call in the kernel's own float32, with no location that would make a wild address."""
    locations = call.locations.float().nan_to_num(_BEFORE_LEVEL).clamp_(_BEFORE_LEVEL, _AFTER_LEVEL)
    return call._replace(
        value=call.value.float().contiguous(),
        weights=call.weights.float().contiguous(),
        locations=locations.contiguous(),
    )


def _attend(levels: Geometry, sent: AttentionCall) -> Tensor:
    """``sent`` is a call as ``_for_kernel`` has prepared it."""
    shapes = torch.stack([levels.height, levels.width], dim=1).int()
    starts = levels.start.int()
    levels_by_points = (len(starts), -1)
    locations = sent.locations.unflatten(3, levels_by_points)
    weights = sent.weights.unflatten(3, levels_by_points)
    return mx_driving.kernel(_FUNCTION)(sent.value, shapes, starts, locations, weights)


BACKEND = MxDrivingAttention()
