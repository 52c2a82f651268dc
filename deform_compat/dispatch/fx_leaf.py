"""Under ``torch.fx``, a call of a public function becomes one node that targets the function."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.fx import Proxy


def find_tracer(arguments: Iterable[Any]) -> Any:
    """The tracer of the first Proxy among the arguments, or None."""
    for argument in arguments:
        if isinstance(argument, Proxy):
            return argument.tracer
    return None


def leaf(tracer: Any, function: Any, *arguments: Any, **keywords: Any) -> Tensor:
    node: Tensor = tracer.create_proxy("call_function", function, arguments, keywords)
    return node
