"""The decomposition's steps, a tile at a time. The backward samples again, so nothing is kept."""

import functools
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from deform_compat.checking.probe import probe_samples
from deform_compat.core.arguments import Sizes
from deform_compat.core.device import device_of
from deform_compat.core.torch_state import is_ordinary
from deform_compat.operators.backend import Backend, Rounding, new_gradients
from deform_compat.operators.base import CallT, Gradients, Role, Wanted, by_name
from deform_compat.operators.gather import Located
from deform_compat.portable import sampler, tiles

_VALUES_PER_SAMPLE = 16  # its rows and weights, apart and stacked


class Tile(NamedTuple):
    call: Any
    table: Tensor
    origin: Sizes  # its first output pixel
    place: tuple[slice, ...]  # in the output and the coordinates


class PortableBackend(Backend[CallT]):
    name = "portable"
    probes: ClassVar[tuple[dict[str, Any], ...]]  # options of the operator's sample()
    channels_first = False
    sums_samples = True  # in the forward, where embedding_bag then stores none

    @abstractmethod
    def depth(self, call: CallT) -> int:
        """The channels of one sample."""

    @abstractmethod
    def table(self, call: CallT) -> Tensor: ...

    @abstractmethod
    def image_in(self, table: Tensor, call: CallT) -> Tensor:
        """The reverse of ``table``, as a view."""

    @abstractmethod
    def locate(self, tile: Tile, backward: bool) -> Located:
        """With the samples of one sum along the last axis."""

    @abstractmethod
    def gradients(self, tile: Tile, samples: Located, slopes: list[Tensor]) -> list[Tensor]:
        """Those of the coordinates and of the scale, in the order of their memory."""

    def outputs(self, tile: Tile) -> Tensor:
        samples = self.locate(tile, backward=False)
        return sampler.values(tile.table, samples, summed=samples.scale.shape[-1])

    def through_outputs(self, tile: Tile, at: Located, grad: Tensor, found: Gradients) -> Tensor:
        """The gradient of the samples' values."""
        return grad.reshape(*grad.shape[:-1], -1, 1, tile.table.shape[1])

    def rounding(self, call: CallT) -> Rounding:
        return Rounding(products=device_of(call.input).reduces_matmul())

    def reasons(self, call: CallT) -> list[str]:
        if call.input.is_cpu or not is_ordinary(call.input):
            return []
        return probe_samples(self, call, self.probes, last_resort=True)

    def forward(self, call: CallT) -> Tensor:
        output = call.input.new_empty(call.output_shape)
        stores_none = self.sums_samples and device_of(output).has_embedding_bag
        for _, _, run in self._runs(call, 0 if stores_none else self.depth(call)):
            for tile in run:
                _store(self.outputs(tile), output[tile.place])
        return output

    def backward(self, call: CallT, grad: Tensor, wanted: Wanted) -> Gradients:
        return self.add_gradients(call, grad, wanted, {})

    def add_gradients(self, call: Any, grad: Tensor, wanted: Wanted, found: Gradients) -> Gradients:
        (image, *_), coordinates = call.operator.names, _coordinates(call)
        found.update(new_gradients(call, {image, *coordinates}.intersection(wanted)))
        for images, table, run in self._runs(call, self.depth(call)):
            grad_table = torch.zeros_like(table) if image in found else None
            for tile in run:
                samples = self.locate(tile, backward=True)
                part = self.through_outputs(tile, samples, grad[tile.place].to(table.dtype), found)
                if grad_table is not None:
                    sampler.add_table_gradient(grad_table, samples, part)
                if found.keys() & coordinates:
                    results = self.gradients(tile, samples, sampler.slopes(table, samples, part))
                    for name, result in zip(coordinates, results):
                        if name in found:
                            _store(result, found[name][tile.place])
            if grad_table is not None:
                found[image][images].copy_(self.image_in(grad_table, tile.call))
        return found

    def _runs(self, call: Any, depth: int) -> Iterator[tuple[slice, Tensor, Iterator[Tile]]]:
        """Images that share a table, and their tiles."""
        shape, given, names = call.output_shape, by_name(call), _coordinates(call)
        size, channels = (shape[2:], [slice(None)]) if self.channels_first else (shape[1:-1], [])
        pixels = shape[0] * math.prod(size)
        samples = given[names[0]].numel() // 2 * (depth + _VALUES_PER_SAMPLE)
        runs, blocks = tiles.cut(call.input, size, (samples + math.prod(shape)) // pixels)

        def tile(run: Any, table: Tensor, images: slice, block: Sequence[slice]) -> Tile:
            place = (images, *channels, *block)
            part = run._replace(**{name: given[name][place] for name in names if name in given})
            return Tile(part, table, tuple(one.start for one in block), place)

        for images in runs:
            run = call._replace(**{next(iter(given)): call.input[images]})
            table = self.table(run)
            yield images, table, map(functools.partial(tile, run, table, images), blocks)


def _coordinates(call: Any) -> list[str]:
    return [name for name, role in call.operator.roles.items() if role is Role.COORDINATE]


def _store(values: Tensor, target: Tensor) -> None:
    target.copy_(values.reshape(target.shape))
