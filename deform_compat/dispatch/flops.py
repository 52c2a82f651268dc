"""Teaches ``torch.utils.flop_counter`` the operators, once the program has imported it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from deform_compat.core import old_torch
from deform_compat.native import torchvision_op
from deform_compat.native.torchvision_op import BACKWARD, FORWARD
from deform_compat.operators.base import AnyOperator, Call, Role, Wanted
from deform_compat.operators.calls import requiring_grad
from deform_compat.operators.conv import CONV
from deform_compat.process.import_hook import when_imported

_COUNTER = "torch.utils.flop_counter"


def _backward_flops(call: Call, wanted: Wanted) -> int:
    """The forward's products, once for each factor that has a wanted gradient."""
    factors = [factor for factor in call.operator.factors if not factor.isdisjoint(wanted)]
    return len(factors) * call.operator.flops(call)


def count_own(operator: AnyOperator) -> None:
    """For one of our dispatcher operators. They cannot be removed, so this has no undo."""

    def call_of(arguments: Sequence[object]) -> Call:
        tensors, options = operator.split(arguments)
        # Old releases hand over shapes alone, so integers have to be made integers again.
        typed = [
            tensor.long() if role is Role.INDEX else tensor
            for tensor, role in zip(tensors, operator.roles.values())
        ]
        call: Call = operator.validate(operator.tensors_type(*typed), options, sizes=False)
        return call

    def forward(*arguments: object) -> int:
        return operator.flops(call_of(arguments))

    def backward(grad: Tensor, wanted: list[bool], *arguments: object) -> int:
        names = [name for name, is_wanted in zip(operator.names, wanted) if is_wanted]
        return _backward_flops(call_of(arguments), names)

    never_undone = ExitStack()
    _teach(operator.overload, forward, never_undone)
    _teach(operator.backward_overload, backward, never_undone)


def count_torchvisions(undo: ExitStack) -> None:
    def call_of(given: torchvision_op.Arguments) -> Call:
        return CONV.validate(given.tensors, given.options(fast=False), sizes=False)

    def forward(*arguments: Any) -> int:
        call = call_of(torchvision_op.Arguments(*arguments))
        return call.operator.flops(call)

    def backward(grad: Tensor, *arguments: Any) -> int:
        call = call_of(torchvision_op.Arguments(*arguments))
        # That operator is not told which gradients are wanted.
        return _backward_flops(call, requiring_grad(call) or CONV.names)

    _teach(torchvision_op.overload(FORWARD), forward, undo)
    _teach(torchvision_op.overload(BACKWARD), backward, undo)


def _teach(overload: Any, flops: Callable[..., int], undo: ExitStack) -> None:
    """Gives the counter a formula for the operator, unless someone else has."""

    def formula(*arguments: object, **about_the_output: object) -> int:
        return flops(*[_as_tensor(argument) for argument in arguments])

    def add() -> None:
        formulas = old_torch.flop_formulas(vars(sys.modules[_COUNTER]))
        if overload.overloadpacket not in formulas:
            formulas[overload.overloadpacket] = formula
            undo.callback(formulas.pop, overload.overloadpacket, None)

    stop_waiting = when_imported(_COUNTER, add)
    undo.callback(stop_waiting)


def _as_tensor(argument: object) -> object:
    """Old releases hand over a shape in place of each tensor."""
    return torch.empty(argument, device="meta") if type(argument) is torch.Size else argument
