"""Teaches ``torch.utils.flop_counter`` the operators, once the program has imported it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from deform_compat.operators.base import Operator, Role
from deform_compat.operators.conv import CONV, stock
from deform_compat.startup.import_hook import when_imported

_COUNTER = "torch.utils.flop_counter"


def count_own(operator: Operator[Any]) -> None:
    def flops(arguments: Sequence[Any], wanted: Sequence[bool] | None) -> int:
        tensors, options = operator.split(arguments)
        # Old versions lose the dtypes.
        typed = [
            t.long() if r is Role.INDEX else t for t, r in zip(tensors, operator.roles.values())
        ]
        return operator.flops(operator.validate(typed, options, sizes=False), wanted)

    forever = ExitStack()
    _teach(operator.overload, lambda *arguments: flops(arguments, None), forever)
    _teach(operator.backward_overload, lambda _, wanted, *rest: flops(rest, wanted), forever)


def count_torchvisions(undo: ExitStack) -> None:
    def flops(arguments: Sequence[Any], backward: bool) -> int:
        given = stock.Arguments(*arguments)
        call = CONV.validate(given.tensors, (*given.window, False, False), sizes=False)
        # Its backward is not told which gradients are wanted.
        wanted = [t is not None and t.requires_grad for t in call.tensors]
        return CONV.flops(call, (wanted if any(wanted) else [True] * 5) if backward else None)

    _teach(stock.overload(stock.FORWARD), lambda *arguments: flops(arguments, False), undo)
    _teach(stock.overload(stock.BACKWARD), lambda _, *arguments: flops(arguments, True), undo)


def _teach(overload: Any, flops: Callable[..., int], undo: ExitStack) -> None:
    def formula(*arguments: Any, **output: Any) -> int:
        # Old versions hand over shapes.
        return flops(
            *[torch.empty(a, device="meta") if type(a) is torch.Size else a for a in arguments]
        )

    def add() -> None:
        counter = vars(sys.modules[_COUNTER])
        formulas = counter.get("flop_registry") or counter["flop_mapping"]
        if formulas.setdefault(overload.overloadpacket, formula) is formula:
            undo.callback(formulas.pop, overload.overloadpacket, None)

    undo.callback(when_imported(_COUNTER, add))
