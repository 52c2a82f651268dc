"""The records that the host and the kernels share. This module does not import Triton.

Each record is launched as a plain tuple, and the kernel gives the fields their names again. There
an integer or a float is a Triton scalar, and a tensor is a pointer to its first element.
"""

from typing import NamedTuple

from torch import Tensor

PackedSizes = tuple[int, ...]
# Pixels are counted in 32 bits, less the one that packing takes. Elements are counted in 64.
PIXEL_LIMIT = 2**30 - 2


def pack(number: int) -> int:
    """Hides a number of zero or more from Triton's specialisation. The kernels ``unpack`` it.

    Triton compiles anew when an integer becomes 1 or a multiple of 16, and ``do_not_specialize``
    does not reach into a tuple. A packed number is odd and at least 3, so it is never either.
    """
    return 2 * number + 3


class CallSizes(NamedTuple):
    """The sizes that may change from call to call without a new compilation."""

    pixels: int  # of the output, over the whole batch
    image_pixels: int  # from one image of the batch to the next
    height: int
    width: int
    start: int  # the pixel of an image at which the sampled map begins
    out_height: int
    out_width: int
    # Attention has no window, and leaves these at zero.
    stride_y: int = 0
    stride_x: int = 0
    padding_y: int = 0
    padding_x: int = 0
    dilation_y: int = 0
    dilation_x: int = 0
    # Only a volume has these.
    depth: int = 1
    out_depth: int = 1
    stride_z: int = 0
    padding_z: int = 0
    dilation_z: int = 0
    # So many programs share one tile's taps, and its blocks, so that a small call fills the GPU.
    tap_parts: int = 1
    block_parts: int = 1

    def packed(self) -> PackedSizes:
        return tuple(pack(size) for size in self)


class OffsetScale(NamedTuple):
    """The aggregation's ``offset_scale``."""

    value: float
    packed_whole: int  # its magnitude if it is a whole number, and otherwise zero


class SumBuffers(NamedTuple):
    """Where a backward kernel sums its gradients. ``cuda/sums.py`` makes and reads them."""

    image_floats: Tensor
    image_integers: Tensor  # used only in deterministic mode
    units: Tensor  # one value: how many of those integers make a float of 1
    offset: Tensor
    mask: Tensor


class WantedFlags(NamedTuple):
    """Each is 1.0 if that gradient is wanted, or 0.0. Triton compiles anew for an integer 1."""

    image: float
    offset: float
    mask: float
