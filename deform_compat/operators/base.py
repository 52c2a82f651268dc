"""What an operator is. Shared code knows nothing else of one.

An operator has three records:

    tensors   what the caller gave, such as ``ConvTensors(input, offset, weight, bias, mask)``
    options   the rest of the arguments, such as ``ConvOptions(stride, padding, ...)``
    call      both of them once they are validated, such as ``ConvCall``

They are named tuples, which every release of ``torch.compile`` can trace. Before torch 2.6 it
cannot read their properties, defaults or ``_replace``. So code that it may trace gives every field,
and asks ``operator.tensors_of(call)`` in place of ``call.tensors``.
"""

from __future__ import annotations

import enum
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, Optional, Protocol, TypeVar

from torch import Tensor

from deform_compat.core.arguments import Sizes

Tensors = tuple[Optional[Tensor], ...]  # An optional tensor that is absent is None.
Wanted = Collection[str]  # The names of the tensors whose gradients are asked for.
Gradients = dict[str, Tensor]  # By the name of their tensor.
SampleOptions = Mapping[str, Any]  # Keywords for one operator's ``sample``.
Place = tuple[slice, ...]  # The index of a part of a tensor.

TensorsT = TypeVar("TensorsT", bound=Tensors)
OptionsT = TypeVar("OptionsT", bound="Options")
CallT = TypeVar("CallT", bound="Call")

# Part of each dispatcher operator's name. dispatch/library.py says when it must rise.
_REVISION = 2


class Role(enum.Enum):
    """What a tensor holds, which decides the dtypes that it may have."""

    DATA = enum.auto()  # It has the dtype of the input and of the result.
    COORDINATE = enum.auto()  # It has that dtype too, or float32 beside a half type.
    INDEX = enum.auto()  # It holds integers, which are neither cast nor differentiated.


class Options(Protocol):
    """Any operator's record of options."""

    def __iter__(self) -> Iterator[object]: ...
    def _asdict(self) -> dict[str, Any]: ...


class Call(Protocol):
    """Any operator's validated call. Its shapes are checked, but its strides may be anything."""

    @property
    def operator(self) -> AnyOperator: ...

    @property
    def input(self) -> Tensor:
        """The tensor that is sampled. The result has its dtype and device."""

    @property
    def tensors(self) -> Tensors: ...

    @property
    def fast(self) -> bool:
        """Whether any back end may take the call, even if that changes torchvision's bits."""

    @property
    def training(self) -> bool:
        """Whether a backward may follow. It has nothing to do with ``Module.training``."""

    @property
    def output_shape(self) -> tuple[int, ...]: ...

    def with_tensors(self: CallT, tensors: Iterable[Tensor | None]) -> CallT:
        """The same call on other tensors, which are not validated."""

    def _replace(self: CallT, *args: Any, **fields: Any) -> CallT: ...
    def __hash__(self) -> int: ...


class Epilogue(Protocol):
    """What is left to do to an output, once ``normalize`` has changed the arguments."""

    def apply(self, output: Tensor) -> Tensor: ...


class Crop(NamedTuple):
    """A small call that gives a part of a large call's results."""

    call: Call
    places: dict[str, Place]  # Where it lies in "output" and in each tensor that was cut.


class Operator(ABC, Generic[TensorsT, OptionsT, CallT]):
    """One kind of deformable layer, with all that is true of it on every device."""

    name: ClassVar[str]  # That of its public function.
    short_name: ClassVar[str]  # That of its dispatcher operator, and its name in commands.

    # These tables list the fields of its records, in order.
    roles: ClassVar[dict[str, Role]]
    option_schema: ClassVar[dict[str, str]]  # Each option's type in a dispatcher schema.
    optional: ClassVar[tuple[str, ...]] = ()  # The tensors that may be None.

    # The two factors of the products that ``flops`` counts, as the tensors that make up each.
    factors: ClassVar[tuple[set[str], ...]] = ()
    # For each tensor, the axes that an exported graph leaves free. Axes with one label are equal.
    free_axes: ClassVar[dict[str, dict[int, str]]] = {}
    # For each tensor whose channels come last, how many axes of pixels or queries come before them.
    axes_before_channels: ClassVar[dict[str, int]] = {}

    cases: ClassVar[Mapping[str, SampleOptions]] = {"usual": {}}  # The layers that ``check`` tries.
    typical: ClassVar[SampleOptions] = {}  # A layer that most kernels take.

    # Its operators in ``torch.ops.deform_compat``, which dispatch/library.py defines.
    overload: Callable[..., Tensor]
    backward_overload: Callable[..., list[Tensor]]

    def __init__(
        self,
        tensors_type: Callable[..., TensorsT],
        options_type: Callable[..., OptionsT],
        runs_on: AnyOperator | None = None,
    ) -> None:
        """``runs_on`` is the operator whose back ends serve this one, if it has none of its own."""
        OPERATORS[self.name] = self
        self.tensors_type = tensors_type
        self.options_type = options_type
        self.runs_on = runs_on
        # The name of the module that serves it in each back end's folder.
        self.module_name: str = (runs_on or self).short_name
        self.schema_name = f"{self.short_name}_v{_REVISION}"

        # Old releases of torch.compile can read these tuples, but not the tables above.
        self.names = tuple(self.roles)
        self.option_names = tuple(self.option_schema)
        self.data_names = tuple(name for name, role in self.roles.items() if role is Role.DATA)
        self.pixel_axes = tuple(self.axes_before_channels.get(name, 0) for name in self.names)

    # From arguments to a call, in the order in which dispatch/request.py takes the steps.

    def bind(self, named: Mapping[str, Any]) -> tuple[TensorsT, OptionsT]:
        """The records for the public function's arguments, which are given by name."""
        tensors = self.tensors_type(*[named[name] for name in self.names])
        options = self.options_type(*[named[name] for name in self.option_names])
        return tensors, options

    def recognises(self, named: Mapping[str, object]) -> bool:
        """Whether arguments that fit several public functions were meant for this one."""
        return True

    def split(self, arguments: Iterable[object]) -> tuple[TensorsT, OptionsT]:
        """The records for its dispatcher operator's arguments: the tensors, then the options."""
        remaining = iter(arguments)
        tensors = self.tensors_type(*itertools.islice(remaining, len(self.names)))
        return tensors, self.options_type(*remaining)

    def is_fast(self, options: OptionsT) -> bool:
        """What ``call.fast`` will be."""
        return True

    def check_limits(self, tensors: TensorsT, options: OptionsT) -> None:
        """Refuses a size past a stated limit, in arguments of any form. It reads no memory.

        What is wrong in other ways may be left to ``validate``.
        """

    def normalize(
        self, tensors: TensorsT, options: OptionsT
    ) -> tuple[TensorsT, OptionsT, Epilogue | None]:
        """Reduces the arguments' other forms to the one that ``validate`` takes."""
        return tensors, options, None

    @abstractmethod
    def validate(self, tensors: TensorsT, options: OptionsT, sizes: bool = True) -> CallT:
        """The call, or an error that says what is wrong. The tensors have passed check_tensors.

        Without ``sizes``, the free axes go unchecked.
        """

    # From a call back to its arguments.

    @abstractmethod
    def tensors_of(self, call: CallT) -> TensorsT: ...

    @abstractmethod
    def options_of(self, call: CallT) -> OptionsT: ...

    # The mathematics.

    @abstractmethod
    def reference(self, call: CallT) -> Tensor:
        """For a float64 CPU call. It is slow and simple, and shares no code with any back end."""

    @abstractmethod
    def decomposition(self, call: CallT) -> Tensor:
        """The call in standard operators, for higher derivatives and ``torch.func``."""

    def exported_decomposition(self, call: CallT) -> Tensor:
        """The call in standard operators, for a graph that will run elsewhere."""
        return self.decomposition(call)

    @abstractmethod
    def flops(self, call: CallT) -> int:
        """Those of the forward's products. A backward repeats them for each factor's gradient."""

    def kernel_size(self, call: CallT) -> Sizes:
        """The sides of its sliding window, if it has one."""
        return ()

    def image_size(self, call: CallT) -> Sizes:
        """The sides of the image that its window slides over, if it has one."""
        return ()

    # For checking a back end.

    @abstractmethod
    def sample(self, **options: Any) -> CallT:
        """A seeded random call. Among the options are dtype, offset_dtype and device."""

    def extent(self, call: CallT) -> float:
        """The largest coordinate, in pixels, that even our own back ends hold in a float."""
        return 0

    def kinks(self, call: CallT, distance: float) -> dict[str, Tensor]:
        """For each tensor, a mask of the gradients that rounding decides.

        Those belong to samples within ``distance`` of a whole pixel, where the slope jumps.
        """
        return {}

    def crops(self, call: CallT) -> list[Crop]:
        """Parts of the call that the reference can afford. None overlap in the output."""
        return whole(call)


AnyOperator = Operator[Any, Any, Any]  # For code that serves them all.

OPERATORS: dict[str, AnyOperator] = {}  # By name. Each operator adds itself.


def whole(call: Call) -> list[Crop]:
    """The call as its own single crop."""
    return [Crop(call, places={})]
