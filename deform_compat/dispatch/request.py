"""The first step of every entry: from arguments to a validated call."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from deform_compat.core import differentiation, tensor_kinds, torch_state
from deform_compat.core.arguments import check_tensors
from deform_compat.core.dtypes import HALF_DTYPES
from deform_compat.core.tensor_kinds import is_ordinary_eager
from deform_compat.core.torch_state import is_autocast_enabled
from deform_compat.dispatch import repeats
from deform_compat.dispatch.repeats import Repeat
from deform_compat.native import interop
from deform_compat.operators.base import (
    AnyOperator,
    Call,
    CallT,
    Epilogue,
    Operator,
    OptionsT,
    TensorsT,
)
from deform_compat.operators.calls import input_of

# Like autocast itself, ours leaves float64 and integers alone.
_CAST_DTYPES = (torch.float32, *HALF_DTYPES)


class Request(NamedTuple):
    """A validated call, and what remains to be done to its result."""

    operator: AnyOperator  # Old releases of torch.compile cannot read ``call.operator``.
    call: Call
    is_ordinary: bool  # Its tensors are ordinary memory, and nothing is recording.
    result_dtype: torch.dtype | None  # Under autocast, the dtype that the input came in.
    epilogue: Epilogue | None
    repeat: Repeat | None  # What is known of such calls, if one has come before.

    def finish(self, output: Tensor) -> Tensor:
        """The caller's result, from the call's output."""
        if self.epilogue is not None:
            output = self.epilogue.apply(output)
        if self.result_dtype is not None and output.dtype != self.result_dtype:
            output = output.to(self.result_dtype)
        return output


def make_request(
    operator: Operator[TensorsT, OptionsT, CallT],
    tensors: TensorsT,
    options: OptionsT,
    in_kernel: bool = False,
) -> Request:
    """``new_request``, unless such a call has been validated before."""
    if torch_state.is_recording():
        return new_request(operator, tensors, options, in_kernel)
    signature = repeats.signature_of(operator, tensors, options, in_kernel)
    repeat = repeats.recall(signature)
    if repeat is not None:
        return Request(
            operator,
            repeat.call_on(tensors),
            is_ordinary=True,
            result_dtype=repeat.result_dtype,
            epilogue=None,
            repeat=repeat,
        )
    request = new_request(operator, tensors, options, in_kernel)
    if request.epilogue is None:
        repeats.remember(signature, tensors, options, request.call, request.result_dtype)
    return request


def new_request(
    operator: Operator[TensorsT, OptionsT, CallT],
    tensors: TensorsT,
    options: OptionsT,
    in_kernel: bool = False,
    sizes: bool = True,
) -> Request:
    """Validates a call, or raises an error that says what is wrong with it.

    Args:
        in_kernel: the call came through torch's dispatcher, which has already dealt with autocast,
            autograd and recording.
        sizes: whether to check the batch and the image's size, which a graph may leave free.
    """
    check_tensors(operator.names, tensors, operator.optional)
    if sizes:
        check_limits(operator, tensors, options)

    result_dtype = None
    if not in_kernel and _is_autocast(operator, tensors, options):
        result_dtype = input_of(tensors).dtype
        tensors = cast(operator, tensors, operator.is_fast(options))
    make_usable = tensor_kinds.materialised if in_kernel else tensor_kinds.viewable
    usable = [None if tensor is None else make_usable(tensor) for tensor in tensors]

    # To Dynamo, comparing sizes would pin them. The operator in its graph compares them later.
    if torch_state.is_dynamo_tracing() and not differentiation.needs_decomposition(usable):
        sizes = False
    tensors, options, epilogue = operator.normalize(operator.tensors_type(*usable), options)
    with torch_state.untraced():
        call = operator.validate(tensors, options, sizes)
    is_ordinary = in_kernel or is_ordinary_eager(usable)
    return Request(operator, call, is_ordinary, result_dtype, epilogue, repeat=None)


def check_limits(
    operator: Operator[TensorsT, OptionsT, CallT], tensors: TensorsT, options: OptionsT
) -> None:
    """Comes before any cast, pad or reshape, since those would copy a tensor that is too large."""
    if torch_state.is_dynamo_tracing():
        return  # The operator in its graph checks.
    with torch_state.untraced():
        operator.check_limits(tensors, options)


def _is_autocast(
    operator: Operator[TensorsT, OptionsT, CallT], tensors: TensorsT, options: OptionsT
) -> bool:
    if not is_autocast_enabled(input_of(tensors).device.type):
        return False
    return operator.is_fast(options) or not interop.skips_autocast(operator, tensors)


def cast(operator: Operator[TensorsT, OptionsT, CallT], tensors: TensorsT, fast: bool) -> TensorsT:
    """Our rule for autocast: all goes to float32, as in torchvision on CUDA.

    With ``fast``, the data takes the input's half type, if it has one. Coordinates are never
    rounded down, and those that are in that half type already stay in it.
    """
    input_dtype = input_of(tensors).dtype
    data_dtype = input_dtype if fast and input_dtype in HALF_DTYPES else torch.float32
    results = []
    for name, tensor in zip(operator.names, tensors):
        if tensor is not None and tensor.dtype in _CAST_DTYPES and tensor.dtype != data_dtype:
            tensor = tensor.to(data_dtype if name in operator.data_names else torch.float32)
        results.append(tensor)
    return operator.tensors_type(*results)
