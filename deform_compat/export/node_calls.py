"""Reads the arguments of a deformable node, in any kind of graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from deform_compat.dispatch.functions import FUNCTIONS
from deform_compat.native import torchvision_op
from deform_compat.operators.base import AnyOperator, Options
from deform_compat.operators.conv import CONV

if TYPE_CHECKING:
    from torch._ops import OpOverload

Operand = TypeVar("Operand")  # A tensor, or what stands for one in a graph.


@dataclass(frozen=True)
class NodeCall(Generic[Operand]):
    """What one node asks of an operator. Nothing in it is validated."""

    operator: AnyOperator
    tensors: dict[str, Operand]  # By name, in the operator's order. Absent ones are left out.
    options: Options

    def all_tensors(self) -> list[Operand | None]:
        """In the operator's order, with None for each one that is absent."""
        return [self.tensors.get(name) for name in self.operator.names]


def node_call(
    operator: AnyOperator, tensors: Iterable[Operand | None], options: Options
) -> NodeCall[Operand]:
    """The call for an operator's records of tensors and options."""
    named = zip(operator.names, tensors)
    present = {name: tensor for name, tensor in named if tensor is not None}
    return NodeCall(operator, present, options)


class Target(NamedTuple):
    """A dispatcher operator that a graph's node may call."""

    overload: OpOverload
    operator: AnyOperator  # What it computes.
    is_torchvisions: bool  # Then its parameters are torchvision's, and not the operator's.

    @property
    def parameters(self) -> tuple[str, ...]:
        if self.is_torchvisions:
            return torchvision_op.Arguments._fields
        return (*self.operator.names, *self.operator.option_names)

    def read(self, arguments: Sequence[Any]) -> NodeCall[Any]:
        """Takes one of the graph's own values for each parameter."""
        if self.is_torchvisions:
            given = torchvision_op.Arguments(*arguments)
            return node_call(self.operator, given.tensors, given.options(fast=False))
        tensors, options = self.operator.split(arguments)
        return node_call(self.operator, tensors, options)


def targets() -> list[Target]:
    """torchvision's operator, and each of ours."""
    import torchvision  # noqa: F401 - importing it defines its operator

    found = [Target(torchvision_op.overload(torchvision_op.FORWARD), CONV, is_torchvisions=True)]
    for operator in FUNCTIONS.values():
        overload: Any = operator.overload  # operators/ knows torch's object only as a callable.
        found.append(Target(overload, operator, is_torchvisions=False))
    return found
