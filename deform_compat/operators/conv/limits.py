"""The convolution's limits of size."""

from collections.abc import Sequence
from typing import Any

from deform_compat.core.arguments import as_int
from deform_compat.core.torch_state import example_sizes
from deform_compat.operators.conv.call import kernel_of
from deform_compat.operators.conv.normalize import padding_name
from deform_compat.operators.conv.planar import MOST_ROWS, least_rows
from deform_compat.operators.window import check_extents, make_window


def check_limits(tensors: Sequence[Any], options: Sequence[Any], rank: int) -> None:
    input, _, weight, _, _ = tensors
    stride, padding, dilation, _, _ = options
    name = padding_name(padding)
    window = make_window(kernel_of(weight, rank), stride, 0 if name else padding, dilation, rank)
    if input.dim() not in (rank + 1, rank + 2):  # without or with a batch
        return
    if name == "same":
        added = [step * (side - 1) for side, step in zip(window.kernel, window.dilation)]
    else:
        added = [2 * one for one in window.padding]
    channels, *image = input.shape[-rank - 1 :]
    check_extents(image, (channels, weight.shape[0]), tuple(added))
    if rank == 3 and (volume := example_sizes(image)):
        depth, height, _ = volume
        as_int("the rows in all of a volume's slices", least_rows(depth, height), 0, MOST_ROWS)
