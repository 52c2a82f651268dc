"""The fused kernels of Huawei's Driving SDK.

Importing mx_driving rewires torch (``is_cuda`` comes to mean ``is_npu``, for one), so it is used
only if the program has imported it.
"""

import sys
from typing import Any

from torch import Tensor


def missing(function: str) -> list[str]:
    """The reason why this function cannot be called, if there is one."""
    if sys.modules.get("mx_driving") is None:
        return ["the program has not imported mx_driving"]
    found = hasattr(sys.modules["mx_driving"], function)
    return [] if found else [f"this mx_driving has no {function}"]


def too_many(*limits: tuple[str, int, int]) -> list[str]:
    """Each limit is what is counted, the count, and the most allowed."""
    return [f"it takes at most {most} {what}, got {n}" for what, n, most in limits if n > most]


def call_kernel(function: str, *arguments: Any) -> Tensor:
    output: Tensor = getattr(sys.modules["mx_driving"], function)(*arguments)
    return output
