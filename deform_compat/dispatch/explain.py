"""``explain``, and the reading of any public function's arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from deform_compat.core.differentiation import needs_decomposition
from deform_compat.dispatch.execute import needs_grad
from deform_compat.dispatch.functions import FUNCTIONS
from deform_compat.dispatch.request import Request, new_request
from deform_compat.dispatch.routing import Route, choose, choose_decomposition
from deform_compat.operators.base import AnyOperator, Tensors
from deform_compat.settings import state


def explain(
    function_or_input: Callable[..., Tensor] | Tensor | None = None,
    /,
    *arguments: object,
    **keywords: object,
) -> Route:
    """Gives the route that a call would take now, without running it.

    On an accelerator under ``fast``, the first real call of a layer times the back ends, and may
    then choose another.

    It takes the arguments of any of the operators:

        explain(input, offset, weight, bias=None, stride=1, padding=0, dilation=1, mask=None)
        explain(input, offset, mask, *, kernel_size, stride=1, padding=0, dilation=1, groups=1,
                offset_scale=1.0, remove_center=False)
        explain(value, spatial_shapes, locations, weights, *, points=None)

    Args:
        function_or_input: the first of those arguments. Or else the operator's function, such as
            ``deform_conv3d``, which all the arguments then follow.
        arguments: the other positional arguments, with the shapes that the operator takes.
        keywords: the keyword arguments.

    Returns:
        A route, which prints as a few lines of text. Its ``backend`` names the back end that
        would run the call. Its ``declined`` maps each back end ahead of that one to its reasons.

    Raises:
        TypeError: if no operator has such parameters.
        RuntimeError: if the call is invalid, or if no back end can run it.

    Examples:
        >>> import torch, deform_compat
        >>> input, weight = torch.rand(1, 4, 8, 8), torch.rand(6, 4, 3, 3)
        >>> offset = torch.zeros(1, 18, 8, 8)
        >>> with deform_compat.patched(backend="portable"):
        ...     print(deform_compat.explain(input, offset, weight, padding=1))
        runs on portable
    """
    if not callable(function_or_input) and (function_or_input is not None or arguments):
        arguments = (function_or_input, *arguments)
    call = read_call(function_or_input, arguments, keywords).request.call
    call = call._replace(training=needs_grad(call.tensors))
    if needs_decomposition(call.tensors):
        return choose_decomposition(call, state.settings.backend)
    return choose(call, state.settings.backend)


explain.__module__ = "deform_compat"  # As functions.py does for the others.


class ReadCall(NamedTuple):
    request: Request
    given: Tensors  # Its tensors as the caller gave them.


class _Bound(NamedTuple):
    operator: AnyOperator
    named: Mapping[str, object]


def read_call(
    function: object, arguments: Sequence[object], keywords: Mapping[str, object]
) -> ReadCall:
    """Validates a call of ``function``. If that is not one of ours, the arguments tell which."""
    candidates = [ours for ours in FUNCTIONS if ours is function] or list(FUNCTIONS)
    fitting = _fitting(candidates, arguments, keywords)
    recognised = [bound for bound in fitting if bound.operator.recognises(bound.named)]
    operator, named = (recognised or fitting)[0]
    tensors, options = operator.bind(named)
    return ReadCall(new_request(operator, tensors, options), given=tensors)


def _fitting(
    functions: Sequence[Callable[..., Tensor]],
    arguments: Sequence[object],
    keywords: Mapping[str, object],
) -> list[_Bound]:
    """The arguments by name, for each function that takes them. It raises if none does."""
    fitting = []
    errors = []
    for function in functions:
        try:
            bound = inspect.signature(function).bind(*arguments, **keywords)
        except TypeError as error:
            errors.append(error)
            continue
        bound.apply_defaults()
        fitting.append(_Bound(FUNCTIONS[function], bound.arguments))
    if not fitting:
        raise errors[0]
    return fitting
