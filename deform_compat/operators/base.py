"""What an operator is. Shared code knows nothing else of one."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Optional, Protocol, TypeVar

import torch
from torch import Tensor

from deform_compat.core.dtypes import dtype_name

Tensors = tuple[Optional[Tensor], ...]
CallT = TypeVar("CallT", bound="Call")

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
    def tensors(self) -> tuple[Any, ...]: ...  # gradients come in this order too
    @property
    def fast(self) -> bool: ...  # any back end may take it
    @property
    def training(self) -> bool: ...  # a backward may follow
    @property
    def output_shape(self) -> tuple[int, ...]: ...
    def with_tensors(self: CallT, tensors: Sequence[Any]) -> CallT: ...
    def _replace(self: CallT, *, fast: bool = ..., training: bool = ...) -> CallT: ...
    def __getitem__(self, index: Any, /) -> Any: ...


class Excerpt(NamedTuple):
    """A small call that gives a part of a large call's results."""

    call: Any
    places: tuple[Any, ...]  # the index of its part of the output, then of each tensor


class Contender(NamedTuple):
    """Something for a benchmark to time."""

    function: Callable[..., Tensor]
    tensors: Sequence[Tensor | None]


class Operator(ABC, Generic[CallT]):
    """Its *arguments* are its tensors and then its options, in the order of its schema."""

    name: ClassVar[str]  # of the public function
    short_name: ClassVar[str]  # of its folder, its back ends' modules and its dispatcher operator
    roles: ClassVar[dict[str, Role]]  # for each tensor
    optional: ClassVar[tuple[str, ...]] = ()  # tensors that may be None
    options: ClassVar[dict[str, str]]  # each one's type in a dispatcher schema
    # The axes that an exported graph leaves free, by tensor. Those with one name are equal.
    free_axes: ClassVar[dict[str, dict[int, str]]] = {}
    cases: ClassVar[dict[str, dict[str, Any]]] = {"usual": {}}  # for ``check``: options of sample()
    typical: ClassVar[dict[str, Any]] = {}  # the options for a layer that most kernels take
    benchmarks: ClassVar[dict[str, Sequence[Any]]] = {}  # sets of layers: each has name and batch
    overload: Any  # in torch.ops, where dispatch/ defines it
    backward_overload: Any

    def __init__(self) -> None:
        OPERATORS[self.name] = self
        # Old versions of torch.compile cannot read the tables above.
        self.names, self.option_names = tuple(self.roles), tuple(self.options)
        # For each tensor, how many axes between its batch and its channels count pixels or queries.
        self.pixel_axes = tuple(sum(x > 0 for x in self.free_axes.get(k, ())) for k in self.names)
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
        """For a float64 CPU call: slow, plain, and sharing no mathematics with any back end."""

    @abstractmethod
    def plain_form(self, call: CallT) -> Tensor:
        """In ordinary PyTorch: for higher derivatives, ``torch.func`` and exported graphs."""

    @abstractmethod
    def sample(self, **options: Any) -> CallT:
        """A seeded random call. Among the options are dtype, offset_dtype and device."""

    @abstractmethod
    def flops(self, call: CallT, wanted: Sequence[bool] | None = None) -> int:
        """Of the forward, or of the backward for the gradients that are ``wanted``."""

    # Reading a call.

    def read(self, named: Mapping[str, Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The tensors and options, from the public function's arguments."""
        return tuple(named[k] for k in self.roles), tuple(named[k] for k in self.options)

    def split(self, arguments: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        return arguments[: len(self.names)], arguments[len(self.names) :]

    def in_call_ranks(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        """Views of the user's tensors or their gradients, in the ranks that a call has."""
        return tuple(tensors)

    def prepare(
        self, tensors: Sequence[Any], options: Sequence[Any], validate: Callable[..., CallT]
    ) -> tuple[CallT, Any]:
        """Reduces other spellings to one. Gives the call, and what ``finish`` needs, if any."""
        return validate(self.in_call_ranks(tensors), options), None

    def finish(self, output: Tensor, leftover: Any) -> Tensor:
        return output

    def is_fast(self, options: Sequence[Any]) -> bool:
        """False for a call that owes the results of another library's kernel, bit for bit."""
        return True

    def stock_skips_autocast(self, tensors: Sequence[Any]) -> bool:
        """Whether that library computes these tensors as they are, under autocast too."""
        return False

    # Graphs and autograd.

    def recorded(self, call: CallT) -> Tensor:
        """The call as one dispatcher operator, for whatever watches or compiles it."""
        arguments = [call[index] for index in range(len(self.names))]  # old Dynamo: no .tensors
        overload = getattr(torch.ops.deform_compat, self.schema_name).default  # nor its own fields
        output: Tensor = overload(*arguments, *self.options_of(call))
        return output

    def recorded_backward(self, call: CallT, grad: Tensor, wanted: Sequence[bool]) -> Tensors:
        arguments = [call[index] for index in range(len(self.names))]
        overload = getattr(torch.ops.deform_compat, self.schema_name + "_backward").default
        found = overload(grad, list(wanted), *arguments, *self.options_of(call))
        return tuple([found[sum(wanted[:i])] if want else None for i, want in enumerate(wanted)])

    def exported(self, call: CallT) -> Tensor:
        """The call for a graph that must load without this package."""
        return self.plain_form(call)

    def decomposition(self, call: CallT) -> Tensor:
        """The plain form for a runtime that takes no gradients."""
        return self.plain_form(call)

    def to_saved(self, call: CallT) -> Tensors:
        """What autograd keeps. Checkpointing needs it to be the same on every path."""
        return call.tensors

    def from_saved(self, saved: Sequence[Any]) -> Sequence[Any]:
        return saved

    # Checking and timing.

    def extent(self, call: CallT) -> float:
        """The largest coordinate, in pixels, that even our own back ends hold in a float."""
        return 0

    def kinks(self, call: CallT, distance: float) -> dict[str, Tensor]:
        """By tensor, the gradients that rounding decides: near, but not on, a whole pixel."""
        return {}

    def excerpts(self, call: CallT) -> list[Excerpt]:
        """Parts of the call that the reference can afford. None overlap in the output."""
        return whole(call)

    def benchmark_call(self, layer: Any, **options: Any) -> CallT:
        raise NotImplementedError(f"{self.name} has no benchmark")

    def yardsticks(self, call: CallT) -> dict[str, Contender]:
        """What a benchmark times beside the back ends. The others are multiples of the first."""
        return {}


def whole(call: Call) -> list[Excerpt]:
    return [Excerpt(call, (...,) * (1 + len(call.tensors)))]


def converted(call: CallT, convert: Callable[[Tensor], Any]) -> CallT:
    return call.with_tensors([None if t is None else convert(t) for t in call.tensors])


def in_float64(call: CallT) -> CallT:
    # Two steps, because some devices have no float64.
    return converted(call, lambda t: t.cpu().double() if t.is_floating_point() else t.cpu())


def differentiable(call: Call) -> list[bool]:
    """For each tensor, whether it has a gradient."""
    roles = call.operator.roles.values()
    return [t is not None and role is not Role.INDEX for t, role in zip(call.tensors, roles)]


def describe(call: Call) -> str:
    """One line with the device, dtype and shapes, for logs and errors."""
    shapes = ", ".join(
        f"{name} {'x'.join(map(str, tensor.shape))}"
        for name, tensor in zip(call.operator.names, call.tensors)
        if tensor is not None
    )
    return f"{call.operator.name} on {call[0].device}, {dtype_name(call[0].dtype)} ({shapes})"
