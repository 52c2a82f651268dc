"""Makes a pair of dispatcher operators from an operator, so that graphs reach the back ends.

Inductor's disk cache outlives this process, and knows them by name alone. So nothing that is
traced here reads a setting, and a change to a schema, a shape or the backward needs a new revision.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from deform_compat.core import old_torch
from deform_compat.core.arguments import check_like
from deform_compat.core.torch_state import hidden_from_dynamo, materialised
from deform_compat.dispatch import flops, gradient_layout, path
from deform_compat.dispatch.execute import execute, execute_backward
from deform_compat.dispatch.request import make_request
from deform_compat.operators.base import Operator, split
from deform_compat.process.single_copy import keep_modules

_library: Any = torch.library.Library("deform_compat", "FRAGMENT")
keep_modules()


def define(operator: Operator[Any]) -> None:
    name = operator.schema_name
    tensors = [f"Tensor{'?' * (k in operator.optional)} {k}" for k in operator.names]
    schema = ", ".join([*tensors, *(f"{kind} {k}" for k, kind in operator.options.items())])

    def autograd(*arguments: Any) -> Tensor:
        request = make_request(operator, *split(operator, arguments))
        if not old_torch.HAS_VMAP_RULES:
            gradient_layout.watch_selection(request.call)
        return path.from_autograd_key(request)

    def forward(*arguments: Any) -> Tensor:
        request = make_request(operator, *split(operator, arguments), in_kernel=True)
        with torch.no_grad():
            return request.finish(execute(request.call, False, request.routes))

    def backward(grad: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
        call = make_request(operator, *split(operator, arguments), in_kernel=True).call
        check_like("grad", grad, call.input, call.output_shape)
        names = list(itertools.compress(operator.names, wanted))
        return list(execute_backward(call, materialised(grad), names).values())

    def output_like(*arguments: Any) -> Any:
        call = operator.validate(*split(operator, arguments), sizes=False)
        return call.input.new_empty(call.output_shape)

    def gradients_like(grad: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
        return [tensor.new_empty(tensor.shape) for tensor, want in zip(arguments, wanted) if want]

    def entry_by_entry(info: Any, axes: Any, *arguments: Any) -> tuple[Tensor, int]:
        def part(argument: Any, axis: Any, entry: int) -> Any:
            if type(axis) is not int:
                return argument
            # select's backward would undo what gradient_layout.py does for one image.
            return argument.select(axis, entry) if info.batch_size > 1 else argument.squeeze(axis)

        outputs = [
            operator.overload(*[part(*pair, entry) for pair in zip(arguments, axes)])
            for entry in range(info.batch_size)
        ]
        return torch.stack(outputs), 0

    _library.define(f"{name}({schema}) -> Tensor")
    _library.define(f"{name}_backward(Tensor grad, bool[] wanted, {schema}) -> Tensor[]")
    operator.overload = getattr(torch.ops.deform_compat, name).default
    operator.backward_overload = getattr(torch.ops.deform_compat, f"{name}_backward").default
    # Dynamo must not trace a kernel that runs between two of its graphs.
    _library.impl(name, hidden_from_dynamo(autograd), "Autograd")
    _library.impl(name, hidden_from_dynamo(forward), "CompositeExplicitAutograd")
    _library.impl(name, output_like, "Meta")
    _library.impl(f"{name}_backward", hidden_from_dynamo(backward), "CompositeExplicitAutograd")
    _library.impl(f"{name}_backward", gradients_like, "Meta")
    if old_torch.HAS_VMAP_RULES:
        torch.library.register_vmap(operator.overload, entry_by_entry, lib=_library)
    flops.count_own(operator)
