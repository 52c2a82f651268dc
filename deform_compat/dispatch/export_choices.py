"""What the blocks of ``deform_compat.export`` ask of the exports in this thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from deform_compat.core.torch_state import constant_under_dynamo

# The operators that ``as_functions()`` writes as ONNX functions.
FUNCTION_OPERATORS = ("deform_attention", "deform_aggregate")

forced = ContextVar("forced", default=False)  # It is true inside ``force_decomposition()``.
functions = ContextVar("functions", default=False)  # It is true inside ``as_functions()``.


@contextmanager
def choosing(choice: ContextVar[bool], value: bool = True) -> Iterator[None]:
    token = choice.set(value)
    try:
        yield
    finally:
        choice.reset(token)


@constant_under_dynamo
def is_forced() -> bool:
    return forced.get()


@constant_under_dynamo
def writes_functions() -> bool:
    """Whether an ONNX export runs inside ``as_functions()``. It changes no other kind of export."""
    return functions.get() and torch.onnx.is_in_onnx_export()


def writes_as_function(operator_name: str) -> bool:
    return operator_name in FUNCTION_OPERATORS and writes_functions()
