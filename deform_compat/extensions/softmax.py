"""The softmax that DCNv4's kernels apply to their weights, over the last axis."""

from torch import Tensor

from deform_compat.core.dtypes import working_dtype


def softmax(logits: Tensor) -> Tensor:
    """The weights, in float32 or better."""
    return logits.softmax(-1, dtype=working_dtype(logits.dtype))


def logit_gradient(weights: Tensor, grad_weights: Tensor) -> Tensor:
    """The backward of ``softmax``, from its result and that result's gradient."""
    mean = (weights * grad_weights).sum(-1, keepdim=True)
    return weights * (grad_weights - mean)
