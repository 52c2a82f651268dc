"""The first step of every entry: from arguments to a validated call."""

from __future__ import annotations

import marshal
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deform_compat.core import torch_state
from deform_compat.core.arguments import check_tensors
from deform_compat.core.dtypes import HALF_DTYPES
from deform_compat.core.torch_state import is_autocast_enabled, is_ordinary_eager
from deform_compat.native import interop
from deform_compat.operators.base import Operator

_CAST = (torch.float32, *HALF_DTYPES)


class Validated(NamedTuple):
    """Validation costs as much as a tiny kernel, so its findings are kept for ordinary calls."""

    call_type: type[Any]
    fields: tuple[Any, ...]  # the call's, after its tensors
    casts: tuple[Any, ...]  # under autocast, each tensor's new dtype or None
    result_dtype: torch.dtype | None
    routes: dict[Any, Any]  # for routing to remember its choices in


_validated: dict[tuple[Any, ...], Validated] = {}
_VALIDATED_LIMIT = 4096


class Request(NamedTuple):
    """A call, and what remains to be done to its result."""

    operator: Operator[Any]  # old versions of torch.compile cannot ask the call
    call: Any
    is_ordinary: bool  # ordinary tensors, and nothing is recording
    result_dtype: torch.dtype | None  # if autocast changed the tensors
    epilogue: Any  # what the operator's normalize() left to do
    routes: dict[Any, Any] | None = None

    def finish(self, output: Tensor) -> Tensor:
        if self.epilogue is not None:
            output = self.epilogue.apply(output)
        if self.result_dtype is not None and output.dtype != self.result_dtype:
            output = output.to(self.result_dtype)
        return output


def make_request(
    operator: Operator[Any], tensors: Sequence[Any], options: Sequence[Any], in_kernel: bool = False
) -> Request:
    """``in_kernel`` says that the dispatcher has dealt with autocast, autograd and recording."""
    if torch_state.is_recording():
        return new_request(operator, tensors, options, in_kernel)
    first, *_ = tensors
    try:
        casts = not in_kernel and is_autocast_enabled("cpu" if first.is_cpu else first.device.type)
        written = marshal.dumps(tuple(options), 2)  # as bytes, 1.0 differs from 1
        signature = (operator, casts, written, *map(torch_state.traits, tensors))
        found = _validated.get(signature)
    except (RuntimeError, ValueError, AttributeError):  # not ordinary tensors and options
        return new_request(operator, tensors, options, in_kernel)
    if found is not None:
        if found.casts:
            tensors = [t.to(dtype) if dtype else t for t, dtype in zip(tensors, found.casts)]
        call = tuple.__new__(found.call_type, (*tensors, *found.fields))
        fields = (operator, call, True, found.result_dtype, None, found.routes)
        return tuple.__new__(Request, fields)
    request = new_request(operator, tensors, options, in_kernel)
    call, pairs = request.call, list(zip(tensors, request.call))
    is_cast = request.result_dtype is not None and request.epilogue is None
    dtypes = tuple([b.dtype if is_cast and a is not b else None for a, b in pairs])
    unchanged = all(a is b or (to and a.shape == b.shape) for (a, b), to in zip(pairs, dtypes))
    if unchanged and is_ordinary_eager(tensors) and _is_literal(options):
        if len(_validated) >= _VALIDATED_LIMIT:
            _validated.clear()
        fields, dtypes = call[len(tensors) :], dtypes if any(dtypes) else ()
        _validated[signature] = Validated(type(call), fields, dtypes, request.result_dtype, {})
    return request


def _is_literal(option: Any) -> bool:
    """marshal takes NumPy's values too, but writes their memory without its type or shape."""
    if type(option) in (tuple, list):
        return all(map(_is_literal, option))
    return option is None or type(option) in (int, float, bool, str)


def new_request(
    operator: Operator[Any], tensors: Any, options: Any, in_kernel: bool = False, sizes: bool = True
) -> Request:
    check_tensors(operator.names, tensors, operator.optional)
    if sizes:
        check_limits(operator, tensors, options)
    (input, *_), result_dtype = tensors, None
    fast = "fast" not in operator.option_names or options[operator.option_names.index("fast")]
    if in_kernel:
        tensors = [None if t is None else torch_state.materialised(t) for t in tensors]
    elif is_autocast_enabled(input.device.type) and (
        fast or not interop.skips_autocast(operator, tensors)
    ):
        result_dtype, tensors = input.dtype, cast(operator, tensors, fast)
    if not in_kernel:
        tensors = [torch_state.viewable(tensor) for tensor in tensors]
    # To Dynamo, comparing sizes would pin them. The operator in its graph compares them later.
    if torch_state.is_dynamo_tracing() and not torch_state.needs_decomposition(tensors):
        sizes = False

    def validate(tensors: Sequence[Any], options: Sequence[Any]) -> Any:
        with torch_state.untraced():
            return operator.validate(tensors, options, sizes)

    call, epilogue = operator.normalize(tensors, options, validate)
    return Request(operator, call, in_kernel or is_ordinary_eager(tensors), result_dtype, epilogue)


def check_limits(operator: Operator[Any], tensors: Sequence[Any], options: Sequence[Any]) -> None:
    """Comes before any cast, pad or reshape, since those would copy a tensor that is too large."""
    if not torch_state.is_dynamo_tracing():  # the operator in its graph checks
        with torch_state.untraced():
            operator.check_limits(tensors, options)


def cast(operator: Operator[Any], tensors: Sequence[Any], fast: bool) -> list[Any]:
    """Autocast: to float32, which is torchvision's CUDA rule. ``fast`` keeps a half input half.

    Coordinates are never rounded down. Like autocast itself, it leaves float64 and integers alone.
    """
    input, *_ = tensors
    dtype = input.dtype if fast and input.dtype in HALF_DTYPES else torch.float32
    targets = [dtype if k in operator.data_names else torch.float32 for k in operator.names]
    return [
        t.to(target) if t is not None and t.dtype in _CAST and t.dtype != dtype else t
        for t, target in zip(tensors, targets)
    ]
