"""Random aggregations, and the layers that are checked."""

from typing import Any

from deform_compat.operators import window
from deform_compat.operators.aggregate.call import AggregateCall, validate
from deform_compat.operators.draw import Draw

CASES: dict[str, dict[str, Any]] = {
    **window.CASES,
    "13 channels per group": {"channels": 39, "groups": 3},
    "32 channels per group": {"channels": 128, "groups": 4},
    "offset_scale and remove_center": {"offset_scale": 2.0, "remove_center": True},
    "realistic width": {**window.WIDE_ROWS, "channels": 256, "groups": 1},
}
PROBES: tuple[dict[str, Any], ...] = ({}, CASES["realistic width"])


def random_aggregate(
    channels: int = 8,
    groups: int = 2,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    **common: Any,
) -> AggregateCall:
    like = window.Sample(**common)
    (frame, size, grid), draw = like.geometry(), Draw(like.seed, like.device)
    samples = groups * (frame.kernel[0] * frame.kernel[1] - remove_center)
    exact = like.offset_dtype or like.dtype
    tensors = (
        draw((like.batch, *size, channels), like.dtype),
        draw((like.batch, *grid, 2 * samples), exact, like.spread, like.whole),
        draw((like.batch, *grid, samples), exact),
    )
    return validate(tensors, (*frame, groups, offset_scale, remove_center))
