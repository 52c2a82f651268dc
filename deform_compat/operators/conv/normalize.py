"""Reduces the other ways to ask for a convolution to the one that a call has.

They are: tensors without a batch, padding by name, and a bias of any shape or dtype.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from deform_compat.core.arguments import ArgumentTypeError, Sizes
from deform_compat.core.torch_state import untraced
from deform_compat.operators.conv.call import ConvOptions, ConvTensors, check_bias, kernel_of
from deform_compat.operators.window import make_window


class ConvEpilogue(NamedTuple):
    unbatched: bool
    late_bias: Tensor | None  # torchvision adds a bias of another dtype with type promotion.

    def apply(self, output: Tensor) -> Tensor:
        if self.late_bias is not None:
            ones = [1] * (output.dim() - 2)
            output = output + self.late_bias.reshape(1, -1, *ones)
        if self.unbatched:
            output = output.reshape(output.shape[1:])  # See _as_batch for why it is no squeeze.
        return output


def normalize(
    tensors: ConvTensors, options: ConvOptions, rank: int
) -> tuple[ConvTensors, ConvOptions, ConvEpilogue | None]:
    input, offset, weight, bias, mask = tensors
    unbatched = all(maps is None or maps.dim() == rank + 1 for maps in (input, offset, mask))
    if unbatched:
        input = _as_batch(input)
        offset = _as_batch(offset)
        mask = None if mask is None else _as_batch(mask)

    padding = options.padding
    name = padding_name(padding)
    if name == "valid":
        padding = 0
    elif name == "same":
        input, padding = _pad_to_same(input, weight, options, rank)

    if bias is not None and bias.dim() != 1:
        bias = bias.reshape(-1)
    late_bias = None
    if bias is not None and bias.dtype != input.dtype:
        with untraced():  # Validation will not see this bias.
            kernel_of(weight, rank)
            check_bias(bias, weight)
        late_bias = bias
        bias = None

    has_epilogue = unbatched or late_bias is not None
    return (
        ConvTensors(input, offset, weight, bias, mask),
        ConvOptions(options.stride, padding, options.dilation, options.zero_edge, options.fast),
        ConvEpilogue(unbatched, late_bias) if has_epilogue else None,
    )


def _as_batch(maps: Tensor) -> Tensor:
    """Under ``inference_mode`` torchax has reshape, but neither unsqueeze nor squeeze."""
    return maps.reshape(1, *maps.shape)


def padding_name(padding: object) -> str | None:
    """Gives "same" or "valid", or None if the padding is not a name."""
    # torchvision's DeformConv2d turns a string into a tuple of its letters.
    if isinstance(padding, (tuple, list)) and padding and isinstance(padding[0], str):
        padding = "".join(map(str, padding))
    if not isinstance(padding, str):
        return None
    if padding not in ("same", "valid"):
        raise ArgumentTypeError(f"padding must be 'same', 'valid' or integers, got {padding!r}")
    return padding


def _pad_to_same(
    input: Tensor, weight: Tensor, options: ConvOptions, rank: int
) -> tuple[Tensor, Sizes]:
    """Gives the input and the padding that keep the output at the input's size.

    As in ``conv2d``, an even kernel's odd pixel of padding goes at the bottom and right.
    """
    with untraced():
        window = make_window(kernel_of(weight, rank), options.stride, 0, options.dilation, rank)
    if window.stride != (1,) * rank:
        raise RuntimeError(f"padding='same' needs stride 1, got stride {window.stride}")
    spans = window.spans()
    odd_pixels = []  # As ``pad`` takes them: before and after each axis, from the last axis.
    for span in spans[::-1]:
        odd_pixels += [0, span % 2]
    if input.dim() == rank + 2 and 1 in odd_pixels:
        input = functional.pad(input, odd_pixels)
    return input, tuple([span // 2 for span in spans])
