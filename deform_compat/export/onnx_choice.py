"""Whether an ONNX file gets a ``DeformConv`` node or the decomposition."""

from contextvars import ContextVar

_FIRST_OPSET_WITH_NODE = 19

forced = ContextVar("forced", default=False)


def wants_decomposition(opset: int) -> bool:
    return forced.get() or opset < _FIRST_OPSET_WITH_NODE
