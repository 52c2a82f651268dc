"""Makes a pair of dispatcher operators from an operator, so that graphs reach the back ends.

Inductor's disk cache outlives this process, and knows them by name alone. So nothing that is
traced here reads a setting, and a change to a schema, a shape or the backward needs a new revision.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deform_compat.core import old_torch
from deform_compat.core.arguments import check_like
from deform_compat.core.tensor_kinds import materialised
from deform_compat.core.torch_state import hidden_from_dynamo
from deform_compat.dispatch import flops, gradient_layout, path
from deform_compat.dispatch.execute import execute_backward
from deform_compat.dispatch.request import make_request
from deform_compat.operators.base import AnyOperator
from deform_compat.process.single_copy import keep_modules

_library = torch.library.Library("deform_compat", "FRAGMENT")
keep_modules()  # A second import of the package could not define the operators again.


def define(operator: AnyOperator) -> None:
    forward = operator.schema_name
    backward = f"{forward}_backward"
    parameters = _parameters(operator)
    _library.define(f"{forward}({parameters}) -> Tensor")
    _library.define(f"{backward}(Tensor grad, bool[] wanted, {parameters}) -> Tensor[]")
    operator.overload = getattr(torch.ops.deform_compat, forward).default
    operator.backward_overload = getattr(torch.ops.deform_compat, backward).default

    kernels = _Kernels(operator)
    # Dynamo must not trace a kernel that runs between two of its graphs.
    _library.impl(forward, hidden_from_dynamo(kernels.autograd), "Autograd")
    _library.impl(forward, hidden_from_dynamo(kernels.forward), "CompositeExplicitAutograd")
    _library.impl(forward, kernels.output_like, "Meta")
    _library.impl(backward, hidden_from_dynamo(kernels.backward), "CompositeExplicitAutograd")
    _library.impl(backward, kernels.gradients_like, "Meta")
    if old_torch.HAS_VMAP_RULES:
        torch.library.register_vmap(operator.overload, kernels.entry_by_entry, lib=_library)
    flops.count_own(operator)


def _parameters(operator: AnyOperator) -> str:
    """As a schema lists them: the tensors, and then the options."""
    tensors = [
        f"Tensor? {name}" if name in operator.optional else f"Tensor {name}"
        for name in operator.names
    ]
    options = [f"{kind} {name}" for name, kind in operator.option_schema.items()]
    return ", ".join([*tensors, *options])


class _Kernels:
    """What the dispatcher calls for one operator. ``arguments`` are in the order of its schema."""

    def __init__(self, operator: AnyOperator) -> None:
        self._operator = operator

    def autograd(self, *arguments: object) -> Tensor:
        tensors, options = self._operator.split(arguments)
        request = make_request(self._operator, tensors, options)
        if not old_torch.HAS_VMAP_RULES:
            gradient_layout.watch_selection(request.call)
        return path.from_autograd_key(request)

    def forward(self, *arguments: object) -> Tensor:
        tensors, options = self._operator.split(arguments)
        return path.from_kernel(make_request(self._operator, tensors, options, in_kernel=True))

    def backward(self, grad: Tensor, wanted: list[bool], *arguments: object) -> list[Tensor]:
        tensors, options = self._operator.split(arguments)
        call = make_request(self._operator, tensors, options, in_kernel=True).call
        check_like("grad", grad, call.input, call.output_shape)
        names = [name for name, is_wanted in zip(self._operator.names, wanted) if is_wanted]
        return list(execute_backward(call, materialised(grad), names).values())

    def output_like(self, *arguments: object) -> Tensor:
        tensors, options = self._operator.split(arguments)
        call = self._operator.validate(tensors, options, sizes=False)
        output: Tensor = call.input.new_empty(call.output_shape)
        return output

    def gradients_like(self, grad: Tensor, wanted: list[bool], *arguments: object) -> list[Tensor]:
        tensors, _ = self._operator.split(arguments)
        pairs = zip(tensors, wanted)
        return [tensor.new_empty(tensor.shape) for tensor, is_wanted in pairs if is_wanted]

    def entry_by_entry(
        self, info: Any, batch_axes: Sequence[object], *arguments: object
    ) -> tuple[Tensor, int]:
        """The rule for ``vmap``. It gives the outputs, and the axis that they are stacked on."""

        def part(argument: object, axis: object, entry: int) -> object:
            if not isinstance(argument, Tensor) or not isinstance(axis, int):
                return argument  # All entries share it.
            if info.batch_size == 1:
                # The backward of ``select`` would undo what gradient_layout.py does for one image.
                return argument.squeeze(axis)
            return argument.select(axis, entry)

        outputs = []
        for entry in range(info.batch_size):
            parts = [part(argument, axis, entry) for argument, axis in zip(arguments, batch_axes)]
            outputs.append(self._operator.overload(*parts))
        return torch.stack(outputs), 0
