"""The public functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, Union

import torch  # noqa: F401 - torch 2.1 looks up the scriptable twin's names in this module
from torch import Tensor

from deform_compat.core.torch_state import needs_decomposition
from deform_compat.dispatch.execute import needs_grad
from deform_compat.dispatch.library import define
from deform_compat.dispatch.path import fx_leaf, run
from deform_compat.dispatch.request import Request, new_request
from deform_compat.dispatch.routing import Route, choose, choose_decomposition
from deform_compat.native import scriptable, torchvision_op
from deform_compat.operators.aggregate import AGGREGATE
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.attention.levels import as_tensor
from deform_compat.operators.attention.normalize import flat_if_free
from deform_compat.operators.base import Operator
from deform_compat.operators.conv import CONV, CONV1D, CONV3D
from deform_compat.settings import state

IntOrSizes = Union[int, Sequence[int]]
_Function = TypeVar("_Function", bound=Callable[..., Tensor])

FUNCTIONS: dict[Callable[..., Tensor], Operator[Any]] = {}


def public(operator: Operator[Any]) -> Callable[[_Function], _Function]:
    """Marks the operator's function, and defines its dispatcher operators."""

    def register(function: _Function) -> _Function:
        define(operator)
        FUNCTIONS[function] = operator
        return function

    return register


@public(CONV)
def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrSizes = (1, 1),
    padding: IntOrSizes | str = (0, 0),
    dilation: IntOrSizes = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """``torchvision.ops.deform_conv2d``, on any device.

    Args:
        input: ``[N, C, H, W]``, or ``[C, H, W]`` with an unbatched offset and mask.
        offset: ``[N, 2 * offset_groups * kh * kw, Ho, Wo]``, a (y, x) pair for each tap.
        weight: ``[O, C / groups, kh, kw]``.
        bias: ``[O]``.
        stride: an integer or (height, width).
        padding: the same, or ``"same"`` or ``"valid"``.
        dilation: an integer or (height, width).
        mask: ``[N, offset_groups * kh * kw, Ho, Wo]``, a factor for each sample.

    Returns:
        ``[N, O, Ho, Wo]``.
    """
    node = fx_leaf(deform_conv2d, input, offset, weight, bias, stride, padding, dilation, mask)
    if node is not None:
        return node
    options = (stride, padding, dilation, False, state.settings.fast)
    return run(CONV, (input, offset, weight, bias, mask), options)


@public(AGGREGATE)
def deform_aggregate(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    *,
    kernel_size: IntOrSizes,
    stride: IntOrSizes = 1,
    padding: IntOrSizes = 0,
    dilation: IntOrSizes = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
) -> Tensor:
    """The DCNv3 and DCNv4 operator: a masked sum of deformed samples, with no weight.

    Args:
        input: ``[N, H, W, groups * D]``.
        offset: ``[N, Ho, Wo, groups * taps * 2]``, an (x, y) pair for each tap.
            Taps run down each kernel column in turn.
        mask: ``[N, Ho, Wo, groups * taps]``. No softmax is applied.
        kernel_size: an integer or (height, width), as are stride, padding and dilation.
        offset_scale: multiplies each sample's distance from the window's centre.
        remove_center: leaves out the central tap.

    Returns:
        ``[N, Ho, Wo, groups * D]``.
    """
    options = (kernel_size, stride, padding, dilation, groups, offset_scale, remove_center)
    named = dict(zip(AGGREGATE.option_names, options))
    node = fx_leaf(deform_aggregate, input, offset, mask, **named)
    return run(AGGREGATE, (input, offset, mask), options) if node is None else node


@public(ATTENTION)
def deform_attention(
    value: Tensor,
    spatial_shapes: Tensor | Sequence[Sequence[int]],
    locations: Tensor,
    weights: Tensor,
    *,
    points: Sequence[int] | None = None,
) -> Tensor:
    """Multi-scale deformable attention: for each query and head, a weighted sum of samples.

    Args:
        value: ``[N, S, heads, D]``, the levels' pixels one after another.
        spatial_shapes: each level's (height, width), as a list or a tensor.
        locations: ``[N, Q, heads, levels, P, 2]``, as (x, y) from 0 to 1 across a level.
        weights: ``[N, Q, heads, levels, P]``. No softmax is applied.
        points: a count for each level. With it, locations and weights have one axis of
            ``sum(points)`` in place of ``levels`` and ``P``.

    Returns:
        ``[N, Q, heads * D]``.
    """
    node = fx_leaf(deform_attention, value, spatial_shapes, locations, weights, points=points)
    if node is not None:
        return node
    return attend(value, spatial_shapes, locations, weights, points, skips_nan=False)


@public(CONV1D)
def deform_conv1d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrSizes = 1,
    padding: IntOrSizes | str = 0,
    dilation: IntOrSizes = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """``deform_conv2d`` for ``[N, C, L]``. Each tap has one offset."""
    node = fx_leaf(deform_conv1d, input, offset, weight, bias, stride, padding, dilation, mask)
    tensors, options = (input, offset, weight, bias, mask), (stride, padding, dilation, False, True)
    return run(CONV1D, tensors, options) if node is None else node


@public(CONV3D)
def deform_conv3d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrSizes = 1,
    padding: IntOrSizes | str = 0,
    dilation: IntOrSizes = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """``deform_conv2d`` for ``[N, C, D, H, W]``. Each tap has a (d, h, w) offset."""
    node = fx_leaf(deform_conv3d, input, offset, weight, bias, stride, padding, dilation, mask)
    tensors, options = (input, offset, weight, bias, mask), (stride, padding, dilation, False, True)
    return run(CONV3D, tensors, options) if node is None else node


def attend(
    value: Tensor, shapes: Any, locations: Tensor, weights: Tensor, points: Any, skips_nan: bool
) -> Tensor:
    locations, weights, points = flat_if_free(locations, weights, points)
    tensors = value, as_tensor(shapes, value), locations, weights
    return run(ATTENTION, tensors, (points, skips_nan))


def explain(*args: Any, **kwargs: Any) -> Route:
    """The route that a call would take now, without running it.

    It takes any operator's arguments, which the operator's function may precede. ``.backend`` names
    the back end. ``.declined`` maps each one ahead of it to its reasons.
    """
    function, *rest = args or [None]
    request, _ = read_call(function, rest if callable(function) else args, kwargs)
    call = request.call
    chooser = choose_decomposition if needs_decomposition(call.tensors) else choose
    return chooser(call._replace(training=needs_grad(call.tensors)), state.settings.backend)


def read_call(function: Any, args: Any, kwargs: Any) -> tuple[Request, tuple[Any, ...]]:
    """As a call of that function, or else of the first that takes it, with the tensors as given."""
    errors: list[Exception] = []
    for candidate in [one for one in FUNCTIONS if one is function] or FUNCTIONS:
        try:
            bound = inspect.signature(candidate).bind(*args, **kwargs)
            bound.apply_defaults()
            tensors, options = FUNCTIONS[candidate].bind(bound.arguments)
            return new_request(FUNCTIONS[candidate], tensors, options), tensors
        except (TypeError, RuntimeError) as error:
            errors.append(error)
    # That of the function whose parameters fit, and whose weight has this rank.
    raise max(errors, key=lambda e: (isinstance(e, RuntimeError), "weight must have" not in str(e)))


def _prepare_scriptable() -> Callable[..., Any]:
    torchvision_op.import_error()
    return scriptable.deform_conv2d


deform_conv2d.__prepare_scriptable__ = _prepare_scriptable  # type: ignore[attr-defined]
# Pickles and torch.fx graphs name functions by module, so give them the public one.
for _function in (*FUNCTIONS, explain):
    _function.__module__ = "deform_compat"
