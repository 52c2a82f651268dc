"""torch's own functions for new tensors, for the few places where a tiny call would feel a wrapper.

``cuda_as`` wraps ``torch.empty`` and the methods of ``Tensor``, but not the C++ objects under them.
"""

from collections.abc import Callable

import torch
from torch import Tensor

_METHODS = vars(Tensor.__base__)

empty: Callable[..., Tensor] = torch._C._VariableFunctions.empty
zeros: Callable[..., Tensor] = torch._C._VariableFunctions.zeros
new_empty: Callable[..., Tensor] = _METHODS["new_empty"]
new_zeros: Callable[..., Tensor] = _METHODS["new_zeros"]
