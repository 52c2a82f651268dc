"""The softmax that DCNv4's kernels apply to their weights, over the last axis."""

from torch import Tensor

from deform_compat.core.dtypes import working_dtype


def softmax(logits: Tensor) -> Tensor:
    return logits.softmax(-1, dtype=working_dtype(logits.dtype))


def logit_gradient(weights: Tensor, grad: Tensor) -> Tensor:
    return weights * (grad - (weights * grad).sum(-1, keepdim=True))
