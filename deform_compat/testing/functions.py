"""``assert_matches_reference``: holds one call of a function to the float64 reference."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from deform_compat.checking.comparison import compare, crop_grad, mismatch
from deform_compat.core.private import autocast_off
from deform_compat.dispatch.explain import read_call
from deform_compat.dispatch.higher_derivatives import aliases
from deform_compat.dispatch.request import Request
from deform_compat.dispatch.routing import choose, load_backend
from deform_compat.operators.base import Call, whole
from deform_compat.operators.calls import by_name
from deform_compat.settings import state


def assert_matches_reference(
    function: Callable[..., Tensor], /, *args: object, **kwargs: object
) -> None:
    """Calls ``function(*args, **kwargs)``, and compares the result with the float64 reference.

    The whole output must be within its dtype's tolerance. So must the gradient of each argument
    that requires one. No ``.grad`` changes.

    Args:
        function: one of the operators' functions, or any other that takes the same arguments.
        args: that operator's arguments, with the shapes that its own help gives. For
            ``deform_conv2d`` they begin with ``input [N, C, H, W]``, ``offset [N, 2 * kh * kw, Ho,
            Wo]`` and ``weight [O, C, kh, kw]``. They tell which operator another function is.
        kwargs: its keyword arguments.

    Raises:
        AssertionError: if the output has the wrong shape or dtype, or if a result is off.
        ValueError: if a tensor holds NaN or infinity.
        TypeError: if no operator has such parameters.
        RuntimeError: if the arguments do not fit one another.

    Examples:
        >>> import torch, torchvision
        >>> from deform_compat.testing import assert_matches_reference
        >>> input = torch.rand(1, 4, 8, 8, requires_grad=True)
        >>> offset, weight = torch.randn(1, 18, 6, 6), torch.rand(6, 4, 3, 3)
        >>> assert_matches_reference(torchvision.ops.deform_conv2d, input, offset, weight)

        A function that forgets the offsets fails.

        >>> def rigid(input, offset, weight):
        ...     return torch.conv2d(input, weight)
        >>> assert_matches_reference(rigid, input, offset, weight)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        AssertionError: rigid gives wrong results for deform_conv2d on cpu, float32 ...
    """
    __tracebackhide__ = True  # pytest then shows the failure in the user's own test.
    # One argument may be computed from another, and we want each one's partial derivative.
    args = tuple(aliases(args))
    kwargs = dict(zip(kwargs, aliases(kwargs.values())))
    request, tensors = read_call(function, args, kwargs)
    named = zip(request.operator.names, tensors)
    given = {name: tensor for name, tensor in named if tensor is not None}
    if not all(tensor.detach().cpu().isfinite().all() for tensor in given.values()):
        raise ValueError("assert_matches_reference needs finite tensors, but got NaN or infinity")

    counts_before = dict(state.counts)
    output = function(*args, **kwargs)
    reached_us = state.counts != counts_before

    shape = _result_shape(request)
    if output.shape != shape:
        raise AssertionError(f"the output has shape {tuple(output.shape)}, expected {shape}")
    if output.numel() == 0:
        return
    culprit = getattr(function, "__name__", "the function")
    problem = _problem_with(output, request.call, given, culprit, reached_us)
    if problem is not None:
        raise AssertionError(problem)


def _result_shape(request: Request) -> tuple[int, ...]:
    """That of the caller's result, which unlike the call's output may be unbatched."""
    output = request.call.input.new_empty(request.call.output_shape)
    return tuple(request.finish(output).shape)


def _problem_with(
    output: Tensor, call: Call, given: dict[str, Tensor], culprit: str, reached_us: bool
) -> str | None:
    """``given`` has the call's tensors as they were before validation cast or reshaped them."""
    operator = call.operator
    wanted = []
    if torch.is_grad_enabled():
        wanted = [name for name, tensor in given.items() if tensor.requires_grad]

    route = choose(call._replace(training=bool(wanted)), state.settings.backend)
    backend = load_backend(operator, route.backend)
    rounding = backend.rounding(call)
    if not reached_us:
        # Other people's code rounds positions, as torchvision and grid_sample do.
        rounding = rounding._replace(positions=True)

    # The reference gets the caller's own values, and not those that autocast has rounded.
    validated = by_name(call)
    uncast = {
        name: _with_axes_of(tensor.detach(), validated.get(name)) for name, tensor in given.items()
    }
    call = backend.with_own_edge_rule(call)._replace(**uncast)

    data_dtypes = [tensor.dtype for name, tensor in given.items() if name in operator.data_names]
    if output.dtype not in data_dtypes:
        return f"the output is {output.dtype}, expected the input's {call.input.dtype}"

    output = output.reshape(call.output_shape)
    results = {"output": output}
    grad = None
    if wanted:
        grad = crop_grad(call, whole(call)).to(output.dtype)
        gradients = torch.autograd.grad(output, [given[name] for name in wanted], grad)
        for name, gradient in zip(wanted, gradients):
            results[name] = gradient.reshape(uncast[name].shape)
    with autocast_off():
        return mismatch(culprit, call, compare(call, results, grad, rounding))


def _with_axes_of(given: Tensor, validated: Tensor | None) -> Tensor:
    """The caller's tensor, with the axes that the validated call has for it."""
    if validated is None:  # The call left this tensor to its epilogue.
        return given
    if validated.numel() == given.numel():
        return given.reshape(validated.shape)
    # The validated one was padded, so at most the batch's axis can be taken over.
    return given if given.dim() == validated.dim() else given.unsqueeze(0)
