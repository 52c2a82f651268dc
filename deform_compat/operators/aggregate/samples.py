"""Random aggregations, and the layers that are checked."""

from typing import Any

from deform_compat.operators import window
from deform_compat.operators.aggregate.call import (
    AggregateCall,
    AggregateOptions,
    AggregateTensors,
    count_taps,
    validate,
)
from deform_compat.operators.base import SampleOptions
from deform_compat.operators.draw import Draw

CASES: dict[str, SampleOptions] = {
    **window.CASES,
    "13 channels per group": {"channels": 39, "groups": 3},
    "32 channels per group": {"channels": 128, "groups": 4},
    "offset_scale and remove_center": {"offset_scale": 2.0, "remove_center": True},
    "realistic width": {**window.WIDE_ROWS, "channels": 256, "groups": 1},
}
# For back ends that are made of torch's operators, on a device that may get one of those wrong.
PROBES: tuple[SampleOptions, ...] = ({}, CASES["realistic width"])


def random_aggregate(
    channels: int = 8,
    groups: int = 2,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    **common: Any,
) -> AggregateCall:
    """``common`` has fields of ``window.Sample``."""
    like = window.Sample(**common)
    frame, image_size, output_size = like.geometry()
    draw = Draw(like.seed, like.device)
    samples = groups * count_taps(frame.kernel, remove_center)
    offset_dtype = like.offset_dtype or like.dtype
    tensors = AggregateTensors(
        input=draw((like.batch, *image_size, channels), like.dtype),
        offset=draw((like.batch, *output_size, 2 * samples), offset_dtype, like.spread, like.whole),
        mask=draw((like.batch, *output_size, samples), offset_dtype),
    )
    options = AggregateOptions(
        kernel_size=frame.kernel,
        stride=frame.stride,
        padding=frame.padding,
        dilation=frame.dilation,
        groups=groups,
        offset_scale=offset_scale,
        remove_center=remove_center,
    )
    return validate(tensors, options)
