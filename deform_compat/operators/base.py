"""What an operator is. Shared code knows nothing else of one."""

from __future__ import annotations

import enum
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor

from deform_compat.core.dtypes import dtype_name

Tensors = tuple[Any, ...]  # with None for one that is absent
Wanted = Collection[str]  # the tensors whose gradients are asked for
Gradients = dict[str, Tensor]
CallT = TypeVar("CallT", bound="Call")
Plan = TypeVar("Plan")

plans: dict[Hashable, Any] = {}
_MOST_PLANS = 4096

OPERATORS: dict[str, Operator[Any]] = {}  # by name; each adds itself

_REVISION = 2  # of the dispatcher operators; dispatch/library.py says when it must rise


class Role(enum.Enum):
    DATA = enum.auto()  # has the dtype of the first tensor, and of the result
    COORDINATE = enum.auto()  # the same, or float32 if that is a half type
    INDEX = enum.auto()  # integers, which are neither cast nor differentiated


class Call(Protocol):
    """A validated call: a named tuple of its tensors, its options, ``fast`` and ``training``.

    Every shape has been checked. Any tensor may have any strides.
    """

    @property
    def operator(self) -> Operator[Any]: ...
    @property
    def input(self) -> Tensor: ...  # the first tensor, which has the result's dtype and device
    @property
    def tensors(self) -> tuple[Any, ...]: ...
    @property
    def fast(self) -> bool: ...  # any back end may take it
    @property
    def training(self) -> bool: ...  # a backward may follow
    @property
    def output_shape(self) -> tuple[int, ...]: ...
    def with_tensors(self: CallT, tensors: Sequence[Any]) -> CallT: ...
    def _replace(self: CallT, *args: Any, **fields: Any) -> CallT: ...


class Crop(NamedTuple):
    """A small call that gives a part of a large call's results."""

    call: Any
    places: dict[str, Any]  # the index of its part of "output" and of each tensor, if not the whole


class Operator(ABC, Generic[CallT]):
    """Its *arguments* are its tensors and then its options, in the order of its schema."""

    name: ClassVar[str]  # of the public function
    short_name: ClassVar[str]  # of its dispatcher operator, and in commands
    roles: ClassVar[dict[str, Role]]  # for each tensor
    optional: ClassVar[tuple[str, ...]] = ()  # tensors that may be None
    factors: ClassVar[tuple[str, ...]] = ()  # for ``flops``: the tensors that make up each factor
    options: ClassVar[dict[str, str]]  # each one's type in a dispatcher schema
    # The axes that an exported graph leaves free, by tensor. Those with one name are equal.
    free_axes: ClassVar[dict[str, dict[int, str]]] = {}
    cases: ClassVar[dict[str, dict[str, Any]]] = {"usual": {}}  # for ``check``: options of sample()
    typical: ClassVar[dict[str, Any]] = {}  # the options for a layer that most kernels take
    overload: Any  # in torch.ops, where dispatch/ defines it
    backward_overload: Any

    def __init__(self) -> None:
        OPERATORS[self.name] = self
        # Old versions of torch.compile cannot read the tables above.
        self.names, self.option_names = tuple(self.roles), tuple(self.options)
        # For each tensor, how many axes between its batch and its channels count pixels or queries.
        self.pixel_axes = tuple(sum(x > 0 for x in self.free_axes.get(k, ())) for k in self.names)
        self.folder = self.short_name.removesuffix("1d").removesuffix("3d")  # and back ends' module
        self.schema_name = f"{self.short_name}_v{_REVISION}"
        self.data_names = tuple(name for name, role in self.roles.items() if role is Role.DATA)

    @abstractmethod
    def validate(self, tensors: Sequence[Any], options: Sequence[Any], sizes: bool = True) -> CallT:
        """The call, or an error that says what is wrong. The tensors have passed check_tensors.

        Without ``sizes``, the free axes go unchecked.
        """

    @abstractmethod
    def options_of(self, call: CallT) -> tuple[Any, ...]: ...

    @abstractmethod
    def reference(self, call: CallT) -> Tensor:
        """For a float64 CPU call: slow, simple, and sharing no mathematics with any back end."""

    @abstractmethod
    def decomposition(self, call: CallT) -> Tensor:
        """In standard operators: for higher derivatives, ``torch.func`` and exported graphs."""

    @abstractmethod
    def sample(self, **options: Any) -> CallT:
        """A seeded random call. Among the options are dtype, offset_dtype and device."""

    @abstractmethod
    def flops(self, call: CallT) -> int:
        """Of the forward's products. A backward repeats them for each factor's gradient."""

    def bind(self, named: Mapping[str, Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The tensors and options, from the public function's arguments."""
        return tuple(named[k] for k in self.roles), tuple(named[k] for k in self.options)

    def check_limits(self, tensors: Sequence[Any], options: Sequence[Any]) -> None:
        """Refuses a size past a stated limit, in arguments of any form, and reads no memory.

        What is wrong in other ways may be left to ``validate``.
        """

    def normalize(
        self, tensors: Sequence[Any], options: Sequence[Any], validate: Callable[..., CallT]
    ) -> tuple[CallT, Any]:
        """Reduces the arguments' other forms to one. Gives the call, and its epilogue if any."""
        return validate(tensors, options), None

    def extent(self, call: CallT) -> float:
        """The largest coordinate, in pixels, that even our own back ends hold in a float."""
        return 0

    def kinks(self, call: CallT, distance: float) -> dict[str, Tensor]:
        """By tensor, the gradients that rounding decides: near, but not on, a whole pixel."""
        return {}

    def crops(self, call: CallT) -> list[Crop]:
        """Parts of the call that the reference can afford. None overlap in the output."""
        return whole(call)


def split(operator: Operator[Any], arguments: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    """Into tensors and options."""
    return arguments[: len(operator.names)], arguments[len(operator.names) :]


def whole(call: Call) -> list[Crop]:
    return [Crop(call, {})]


def by_name(call: Call) -> dict[str, Tensor]:
    """The tensors that it has."""
    return {name: t for name, t in zip(call.operator.names, call.tensors) if t is not None}


def converted(call: CallT, convert: Callable[[Tensor], Any]) -> CallT:
    return call.with_tensors([None if t is None else convert(t) for t in call.tensors])


def in_float64(call: CallT) -> CallT:
    # Two steps, because some devices have no float64.
    return converted(call, lambda t: t.cpu().double() if t.is_floating_point() else t.cpu())


def differentiable(call: Call) -> list[str]:
    return [name for name in by_name(call) if call.operator.roles[name] is not Role.INDEX]


def requiring_grad(call: Call) -> list[str]:
    return [name for name, tensor in by_name(call).items() if tensor.requires_grad]


def layer_of(call: Call) -> Hashable:
    """What a layer's calls have in common, whatever their batch and image size."""
    operator, tensors = call.operator, []
    for name, tensor in by_name(call).items():
        free = [axis % tensor.dim() for axis in operator.free_axes.get(name, ())]
        fixed = [size for axis, size in enumerate(tensor.shape) if axis not in free]
        tensors.append((name, tensor.dtype, *fixed))
    return operator, *tensors, *operator.options_of(call)


def by_shapes(plan: Callable[..., Plan]) -> Callable[..., Plan]:
    """Remembers ``plan(call, *more)``, which reads only the call's shapes, options and dtype."""

    @functools.wraps(plan)
    def remembered(call: Any, *more: Hashable) -> Plan:
        tensors = call.tensors
        shapes = [None if tensor is None else tensor.shape for tensor in tensors]
        key = (plan, call.input.dtype, call[len(tensors) :], *shapes, *more)
        if (found := plans.get(key)) is None:
            if len(plans) >= _MOST_PLANS:
                plans.clear()
            found = plans[key] = plan(call, *more)
        return found

    return remembered


def describe(call: Call) -> str:
    """One line with the device, dtype and shapes, for logs and errors."""
    shapes = ", ".join(f"{k} {'x'.join(map(str, t.shape))}" for k, t in by_name(call).items())
    return f"{call.operator.name} on {call.input.device}, {dtype_name(call.input.dtype)} ({shapes})"
