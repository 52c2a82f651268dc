"""Teaches ``torch.utils.flop_counter`` the operators, once the program has imported it."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from deform_compat.core import old_torch
from deform_compat.native import torchvision_op
from deform_compat.native.torchvision_op import BACKWARD, FORWARD
from deform_compat.operators.base import Call, Operator, Role, Wanted, requiring_grad, split
from deform_compat.operators.conv import CONV
from deform_compat.process.import_hook import when_imported

_COUNTER = "torch.utils.flop_counter"


def _flops(call: Call, wanted: Wanted | None) -> int:
    """Of the forward, or of the backward for the gradients that are ``wanted``."""
    factors = [set(names.split()) for names in call.operator.factors]
    products = 1 if wanted is None else sum(not names.isdisjoint(wanted) for names in factors)
    return products * call.operator.flops(call)


def count_own(operator: Operator[Any]) -> None:
    def flops(arguments: Sequence[Any], flags: Sequence[bool] | None) -> int:
        wanted = None if flags is None else list(itertools.compress(operator.names, flags))
        tensors, options = split(operator, arguments)
        # Old versions lose the dtypes.
        pairs = zip(tensors, operator.roles.values())
        typed = [tensor.long() if role is Role.INDEX else tensor for tensor, role in pairs]
        return _flops(operator.validate(typed, options, sizes=False), wanted)

    forever = ExitStack()
    _teach(operator.overload, lambda *arguments: flops(arguments, None), forever)
    _teach(operator.backward_overload, lambda _, wanted, *rest: flops(rest, wanted), forever)


def count_torchvisions(undo: ExitStack) -> None:
    def flops(arguments: Sequence[Any], backward: bool) -> int:
        given = torchvision_op.Arguments(*arguments)
        call = CONV.validate(given.tensors, (*given.window, False, False), sizes=False)
        # Its backward is not told which gradients are wanted.
        return _flops(call, (requiring_grad(call) or CONV.names) if backward else None)

    forward, backward = map(torchvision_op.overload, (FORWARD, BACKWARD))
    _teach(forward, lambda *arguments: flops(arguments, False), undo)
    _teach(backward, lambda _, *arguments: flops(arguments, True), undo)


def _teach(overload: Any, flops: Callable[..., int], undo: ExitStack) -> None:
    def formula(*arguments: Any, **output: Any) -> int:
        # Old versions hand over shapes.
        meta = functools.partial(torch.empty, device="meta")
        return flops(*[meta(one) if type(one) is torch.Size else one for one in arguments])

    def add() -> None:
        formulas = old_torch.flop_formulas(vars(sys.modules[_COUNTER]))
        if formulas.setdefault(overload.overloadpacket, formula) is formula:
            undo.callback(formulas.pop, overload.overloadpacket, None)

    undo.callback(when_imported(_COUNTER, add))
