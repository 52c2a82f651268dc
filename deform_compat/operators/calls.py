"""What can be done with any operator's call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable

from torch import Tensor

from deform_compat.core.dtypes import dtype_name
from deform_compat.operators.base import Call, CallT, Role, Tensors


def input_of(tensors: Tensors) -> Tensor:
    """Every operator's first tensor is the one that it samples, and is never optional."""
    return tensors[0]  # type: ignore[return-value]


def by_name(call: Call) -> dict[str, Tensor]:
    """The tensors that the call has."""
    pairs = zip(call.operator.names, call.tensors)
    return {name: tensor for name, tensor in pairs if tensor is not None}


def converted(call: CallT, convert: Callable[[Tensor], Tensor]) -> CallT:
    """The call with ``convert`` applied to each of its tensors."""
    tensors = [None if tensor is None else convert(tensor) for tensor in call.tensors]
    return call.with_tensors(tensors)


def without_tensors(call: CallT) -> CallT:
    """A call that can be stored without keeping memory alive. ``with_tensors`` completes it."""
    return call.with_tensors([None] * len(call.operator.names))


def in_float64(call: CallT) -> CallT:
    """The call as the reference takes it."""

    def exact(tensor: Tensor) -> Tensor:
        on_cpu = tensor.cpu()  # This comes first, because some devices have no float64.
        return on_cpu.double() if on_cpu.is_floating_point() else on_cpu

    return converted(call, exact)


def differentiable(call: Call) -> list[str]:
    """The names of the tensors that can have a gradient."""
    return [name for name in by_name(call) if call.operator.roles[name] is not Role.INDEX]


def requiring_grad(call: Call) -> list[str]:
    return [name for name, tensor in by_name(call).items() if tensor.requires_grad]


def layer_of(call: Call) -> Hashable:
    """What a layer's calls have in common, whatever their batch and image size."""
    operator = call.operator
    tensors = []
    for name, tensor in by_name(call).items():
        free = [axis % tensor.dim() for axis in operator.free_axes.get(name, ())]
        fixed_sizes = [size for axis, size in enumerate(tensor.shape) if axis not in free]
        tensors.append((name, tensor.dtype, *fixed_sizes))
    return operator, *tensors, operator.options_of(call)


def kind_of(call: Call) -> str:
    """What calls have in common when only the values and strides of their tensors differ.

    It is text, because the symbolic sizes of a call that is being traced cannot be hashed.
    """
    tensors = [(name, tensor.shape, tensor.dtype) for name, tensor in by_name(call).items()]
    return str((without_tensors(call), call.input.device, tensors))


def describe(call: Call) -> str:
    """One line with the device, dtype and shapes, for logs and errors."""
    shapes = [f"{name} {joined_by_x(tensor.shape)}" for name, tensor in by_name(call).items()]
    dtype = dtype_name(call.input.dtype)
    return f"{call.operator.name} on {call.input.device}, {dtype} ({', '.join(shapes)})"


def joined_by_x(sizes: Iterable[int]) -> str:
    """Such as "3x3"."""
    return "x".join(str(size) for size in sizes)
