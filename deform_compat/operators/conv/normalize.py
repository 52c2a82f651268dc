"""Reduces the other ways to ask for a convolution to the one that a call has.

Old versions of ``torch.compile`` trace this, but no property or ``_replace`` of a call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

from deform_compat.core.arguments import ArgumentTypeError
from deform_compat.core.torch_state import untraced
from deform_compat.operators.conv.call import ConvCall, kernel_of
from deform_compat.operators.window import make_window


class Epilogue(NamedTuple):
    unbatched: bool
    late_bias: Tensor | None  # of another dtype: torchvision adds it with type promotion

    def apply(self, output: Tensor) -> Tensor:
        if self.late_bias is not None:
            output = output + self.late_bias.reshape(1, -1, *[1] * (output.dim() - 2))
        return output.reshape(output.shape[1:]) if self.unbatched else output


def _in_call_ranks(tensors: Sequence[Any], rank: int) -> tuple[Any, ...]:
    input, offset, weight, bias, mask = tensors
    if all(maps is None or maps.dim() == rank + 1 for maps in (input, offset, mask)):
        # Under inference_mode torchax has reshape, but neither unsqueeze nor squeeze.
        input, offset, mask = [
            t if t is None else t.reshape(1, *t.shape) for t in (input, offset, mask)
        ]
    if bias is not None and bias.dim() != 1:
        bias = bias.reshape(-1)
    return input, offset, weight, bias, mask


def normalize(
    tensors: Sequence[Any], options: Sequence[Any], validate: Callable[..., ConvCall], rank: int
) -> tuple[ConvCall, Epilogue | None]:
    given, *_ = tensors
    input, offset, weight, bias, mask = _in_call_ranks(tensors, rank)
    unbatched = input.dim() != given.dim()
    stride, padding, dilation, zero_edge, fast = options
    name = padding_name(padding)
    if name == "valid":
        padding = 0
    elif name == "same":
        input, padding = _pad_to_same(input, weight, stride, dilation, rank)
    options = (stride, padding, dilation, zero_edge, fast)
    call = validate((input, offset, weight, bias, mask), options)
    if bias is not None and bias.dtype != input.dtype:
        return validate((input, offset, weight, None, mask), options), Epilogue(unbatched, bias)
    return call, Epilogue(True, None) if unbatched else None


def padding_name(padding: Any) -> str | None:
    """``DeformConv2d`` turns a string into a tuple of its letters."""
    if isinstance(padding, (tuple, list)) and padding and isinstance(padding[0], str):
        padding = "".join(map(str, padding))
    if not isinstance(padding, str):
        return None
    if padding not in ("same", "valid"):
        raise ArgumentTypeError(f"padding must be 'same', 'valid' or integers, got {padding!r}")
    return padding


def _pad_to_same(input: Tensor, weight: Tensor, stride: Any, dilation: Any, rank: int) -> Any:
    """Like ``conv2d``, an even kernel gets its odd pixel of padding at the bottom and right."""
    with untraced():
        window = make_window(kernel_of(weight, rank), stride, 0, dilation, rank)
    if window.stride != (1,) * rank:
        raise RuntimeError(f"padding='same' needs stride 1, got stride {window.stride}")
    spans = [step * (side - 1) for side, step in zip(window.kernel, window.dilation)]
    odd = [n for span in spans[::-1] for n in (0, span % 2)]
    if input.dim() == rank + 2 and 1 in odd:
        input = functional.pad(input, odd)
    return input, tuple([span // 2 for span in spans])
