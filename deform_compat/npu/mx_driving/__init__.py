"""The fused kernels of Huawei's Driving SDK.

Importing mx_driving rewires torch (``is_cuda`` comes to mean ``is_npu``, for one), so it is used
only if the program has imported it.
"""

import sys
from collections.abc import Callable

from torch import Tensor


def missing(function: str) -> list[str]:
    """The reason why this function of mx_driving cannot be called, if there is one."""
    module = sys.modules.get("mx_driving")
    if module is None:
        return ["the program has not imported mx_driving"]
    if not hasattr(module, function):
        return [f"this mx_driving has no {function}"]
    return []


def kernel(function: str) -> Callable[..., Tensor]:
    found: Callable[..., Tensor] = getattr(sys.modules["mx_driving"], function)
    return found
