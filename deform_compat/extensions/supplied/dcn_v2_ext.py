"""``_ext``, the compiled half of DCNv2, for projects that carry their own ``dcn_v2.py``."""

from __future__ import annotations

from typing import Any, NoReturn

from torch import Tensor

from deform_compat.core.arguments import check_tensors
from deform_compat.dispatch.path import compute, gradients
from deform_compat.extensions.convolution import ConvOptions, backward_request, forward_request
from deform_compat.extensions.refusal import refusing

dcn_v2_psroi_pooling_forward = refusing("DCNv2's dcn_v2_psroi_pooling_forward")
dcn_v2_psroi_pooling_backward = refusing("DCNv2's dcn_v2_psroi_pooling_backward")


def dcn_v2_forward(
    input: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, *scalars: Any
) -> Tensor:
    check_tensors(("input", "bias", "mask"), (input, bias, mask))
    return compute(forward_request((input, offset, weight, bias, mask), _options(*scalars)))


def dcn_v2_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    offset: Tensor,
    mask: Tensor,
    grad_output: Tensor,
    *scalars: Any,
) -> list[Tensor]:
    """The gradients of input, offset, mask, weight and bias."""
    check_tensors(("input", "bias", "mask"), (input, bias, mask))
    request = backward_request((input, offset, weight, bias, mask), _options(*scalars))
    tensors = {"input": input, "offset": offset, "mask": mask, "weight": weight, "bias": bias}
    found = gradients(request, grad_output, tensors)
    return [found[name].to(tensor.dtype).view(tensor.shape) for name, tensor in tensors.items()]


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"module {__name__!r} has no attribute {name!r}. It is deform_compat's stand-in for "
        f"DCNv2's extension, supplied because no other {__name__} was found when it was imported."
    )


def _options(
    kh: int, kw: int, sh: int, sw: int, ph: int, pw: int, dh: int, dw: int, deformable_groups: int
) -> ConvOptions:
    return ConvOptions((kh, kw), (sh, sw), (ph, pw), (dh, dw), 1, deformable_groups)
