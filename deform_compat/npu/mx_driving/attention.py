"""The mx_driving back end for ``deform_attention``."""

import functools
import math

import torch
from torch import Tensor

from deform_compat.checking.probe import probe
from deform_compat.npu import mx_driving
from deform_compat.npu.base import AscendBackend
from deform_compat.operators.attention.call import AttentionCall
from deform_compat.operators.attention.decomposition import Geometry, geometry_of
from deform_compat.operators.attention.samples import Heads
from deform_compat.operators.backend import by_autograd
from deform_compat.operators.base import Gradients, Wanted

_FUNCTION = "multi_scale_deformable_attn"
# Its manual has these limits. It checks only the first two.
_MOST_SAMPLES, _MOST_DEPTH, _MOST_HEADS, _DEPTH_STEP = 64, 256, 8, 8
_BEFORE, _AFTER = -1.0, 2.0  # locations that are outside even a level of one pixel


class MxDrivingAttention(AscendBackend[AttentionCall]):
    name = "mx_driving"

    def limits_exceeded(self, call: AttentionCall) -> list[str]:
        if reasons := mx_driving.missing(_FUNCTION):
            return reasons
        heads, depth, points = Heads.of(call)
        if call.value.dtype == torch.float64:
            reasons.append("it has no float64 kernel")
        if len(set(points)) > 1:
            reasons.append(f"it needs as many points in every level, got {list(points)}")
        if depth % _DEPTH_STEP:
            reasons.append(f"it needs a multiple of {_DEPTH_STEP} channels per head, got {depth}")
        return reasons + mx_driving.too_many(
            ("points in all levels", sum(points), _MOST_SAMPLES),
            ("channels per head", depth, _MOST_DEPTH),
            ("heads", heads, _MOST_HEADS),
        )

    def most_elements(self, call: AttentionCall) -> int:
        return max(call.value.numel(), call.locations.numel(), math.prod(call.output_shape))

    def failed_probes(self, call: AttentionCall) -> list[str]:
        """With the call's own heads and points, since they choose among its kernels."""
        layer, device = Heads.of(call), call.value.device

        def calls() -> list[AttentionCall]:
            # Enough queries to give each of a chip's cores several, and then whole pixels.
            whole = {"levels": [(2, 4)] * len(layer.points), "queries": None, "whole": True}
            return [layer.sample(device=device, **more) for more in ({"queries": 100}, whole)]

        return probe(self, device, layer, layer, calls, backward=call.training)

    def forward(self, call: AttentionCall) -> Tensor:
        levels = _levels(call)
        output = _attend(levels, _for_kernel(call)).add_(levels.poison)
        if not call.skips_nan:  # the kernel passes over such samples
            undefined = (call.locations * 0).flatten(3).sum(dim=3) + (call.weights * 0).sum(dim=3)
            output.unflatten(2, (call.value.shape[2], -1)).add_(undefined.unsqueeze(3))
        return output.to(call.value.dtype)

    def backward(self, call: AttentionCall, grad: Tensor, wanted: Wanted) -> Gradients:
        attend = functools.partial(_attend, _levels(call))
        return by_autograd(attend, _for_kernel(call), grad.float())


def _levels(call: AttentionCall) -> Geometry:
    """One entry for each. The kernel trusts them, so they are empty unless they fit the value."""
    return geometry_of(call._replace(points=(1,) * len(call.points)))


def _for_kernel(call: AttentionCall) -> AttentionCall:
    """In float32, as it would compute anyway, and with no location that makes a wild address."""
    locations = call.locations.float().nan_to_num(_BEFORE).clamp_(_BEFORE, _AFTER)
    value, weights = call.value.float().contiguous(), call.weights.float().contiguous()
    return call._replace(value=value, locations=locations.contiguous(), weights=weights)


def _attend(levels: Geometry, sent: AttentionCall) -> Tensor:
    shapes, starts = torch.stack([levels.height, levels.width], dim=1).int(), levels.start.int()
    by_level = [t.unflatten(3, (len(starts), -1)) for t in (sent.locations, sent.weights)]
    return mx_driving.call_kernel(_FUNCTION, sent.value, shapes, starts, *by_level)


BACKEND = MxDrivingAttention()
