"""The convolution's limits of size."""

from deform_compat.operators.conv.call import ConvOptions, ConvTensors, kernel_of
from deform_compat.operators.conv.normalize import padding_name
from deform_compat.operators.window import check_extents, make_window


def check_limits(tensors: ConvTensors, options: ConvOptions, rank: int) -> None:
    name = padding_name(options.padding)
    padding = options.padding if name is None else 0
    kernel = kernel_of(tensors.weight, rank)
    window = make_window(kernel, options.stride, padding, options.dilation, rank)
    unbatched_rank = rank + 1
    if tensors.input.dim() not in (unbatched_rank, unbatched_rank + 1):
        return  # Validation reports it.
    channels, *image = tensors.input.shape[-unbatched_rank:]
    added = window.spans() if name == "same" else [2 * pad for pad in window.padding]
    check_extents(image, channels=(channels, tensors.weight.shape[0]), padding=added)
