"""Silent faults that MPS has, or had in a torch that we support. The stand-in device has all."""

import math


def compute(name, operator, args, kwargs):
    """The operator on host tensors, spoilt as MPS would spoil it."""
    result = operator(*args, **kwargs)
    if name in _FAULTS:
        _FAULTS[name](result, *args)
    return result


def _pad(result, tensor, pad, value=0):
    """Above rank 4, the data is lost once 65,536 elements follow a padded axis."""
    first = min((-1 - place // 2 for place, amount in enumerate(pad) if amount), default=-1)
    if tensor.dim() > 4 and math.prod(result.shape[first:][1:]) >= 2**16:
        result.fill_(value)


def _product(result, *operands):
    """On an M1 or M2, a long sum runs past its operands."""
    if operands[-1].shape[1] >= 2**15 - 1 and min(result.shape[1:]) >= 16:
        result.add_(1000)


def _clamp(result, tensor, low=None, high=None):
    """A NaN becomes a bound."""
    if result.is_floating_point():
        result.masked_fill_(result.isnan(), high if low is None else low)


def _sum(result, tensor, axes=(), *_):
    """A negative axis is miscounted if a tensor above rank 4 ends in ones."""
    if tensor.dim() > 4 and math.prod(tensor.shape[4:]) == 1 and min(axes or [0]) < 0:
        result.zero_()


_FAULTS = {
    "constant_pad_nd": _pad,
    "bmm": _product,
    "baddbmm": _product,
    "clamp": _clamp,
    "sum": _sum,
}
