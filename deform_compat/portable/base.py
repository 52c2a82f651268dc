"""The decomposition's steps, a tile at a time. The backward samples again, so nothing is kept.

Every operator has three tensors that make up its samples: an *image*, the *positions* (offsets or
locations), and a *scale* for each sample (a mask or attention weights). The image becomes a
*table* with one row for each pixel and group, as ``operators/gather.py`` describes.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from deform_compat.checking.probe import probe_samples
from deform_compat.core.arguments import Sizes
from deform_compat.core.device import device_of
from deform_compat.core.tensor_kinds import is_ordinary
from deform_compat.operators.backend import Backend, Rounding, new_gradients
from deform_compat.operators.base import CallT, Gradients, Place, SampleOptions, Wanted
from deform_compat.operators.calls import by_name
from deform_compat.operators.gather import Located
from deform_compat.portable import sampler
from deform_compat.portable.sampler import Slopes
from deform_compat.portable.tiles import Run, Tile, cut

# Beside a sample's channels, each corner has a row and a weight, first apart and then stacked.
_VALUES_PER_CORNER = 4


class PortableBackend(Backend[CallT]):
    name = "portable"
    image_name = "input"
    positions_name = "offset"
    scale_name = "mask"
    channels_first = False  # Whether the output, the positions and the scale have them so.
    sums_samples = True  # Whether an output is just a sum of samples.

    @abstractmethod
    def probes(self, call: CallT) -> Sequence[SampleOptions]:
        """The layers that a device other than the CPU must get right first."""

    @abstractmethod
    def depth(self, call: CallT) -> int:
        """The channels of one sample."""

    @abstractmethod
    def table(self, call: CallT) -> Tensor: ...

    @abstractmethod
    def image_in(self, table: Tensor, call: CallT) -> Tensor:
        """The reverse of ``table``, as a view."""

    @abstractmethod
    def locate(self, tile: Tile[CallT], backward: bool) -> Located:
        """The tile's samples. If outputs are sums of them, one sum lies along the last axis."""

    @abstractmethod
    def coordinate_gradients(
        self, tile: Tile[CallT], samples: Located, slopes: Slopes
    ) -> Gradients:
        """The gradients of the tile's positions and scale, in shapes that reshape to theirs."""

    def rank(self, call: CallT) -> int:
        """The number of coordinates in a sample's position."""
        return 2

    def outputs(self, tile: Tile[CallT]) -> Tensor:
        """The tile's part of the output, in a shape that reshapes to that part's."""
        samples = self.locate(tile, backward=False)
        assert samples.scale is not None  # Only the convolution's mask is optional.
        return sampler.values(tile.table, samples, summed=samples.scale.shape[-1])

    def sample_gradient(
        self, tile: Tile[CallT], samples: Located, grad: Tensor, found: Gradients
    ) -> Tensor:
        """Takes the gradient of ``outputs`` back to the samples' values.

        An operator that has a weight also adds the tile's share to that gradient in ``found``.
        """
        depth = tile.table.shape[1]
        return grad.reshape(*grad.shape[:-1], -1, 1, depth)  # A sum's samples all get the same.

    def rounding(self, call: CallT) -> Rounding:
        return Rounding(products=device_of(call.input).reduces_matmul())

    def reasons(self, call: CallT) -> list[str]:
        if call.input.is_cpu or not is_ordinary(call.input):
            return []
        return probe_samples(self, call, self.probes(call), last_resort=True)

    def forward(self, call: CallT) -> Tensor:
        output = call.input.new_empty(call.output_shape)
        # embedding_bag sums the samples as it reads them, so it never stores their channels.
        sums_at_once = self.sums_samples and device_of(output).has_embedding_bag
        stored_depth = 0 if sums_at_once else self.depth(call)
        for run in self._runs(call, stored_depth):
            for tile in run.tiles:
                _store(self.outputs(tile), output[tile.place])
        return output

    def backward(self, call: CallT, grad: Tensor, wanted: Wanted) -> Gradients:
        found: Gradients = {}
        self.add_gradients(call, grad, wanted, found)
        return found

    def add_gradients(self, call: CallT, grad: Tensor, wanted: Wanted, found: Gradients) -> None:
        """Puts the wanted gradients of the image, the positions and the scale in ``found``."""
        names = {self.image_name, self.positions_name, self.scale_name}
        found.update(new_gradients(call, names.intersection(wanted)))
        wants_coordinates = self.positions_name in found or self.scale_name in found
        for run in self._runs(call, self.depth(call)):
            grad_table = torch.zeros_like(run.table) if self.image_name in found else None
            for tile in run.tiles:
                samples = self.locate(tile, backward=True)
                grad_outputs = grad[tile.place].to(run.table.dtype)
                grad_samples = self.sample_gradient(tile, samples, grad_outputs, found)
                if grad_table is not None:
                    sampler.add_table_gradient(grad_table, samples, grad_samples)
                if wants_coordinates:
                    slopes = sampler.slopes(run.table, samples, grad_samples)
                    for name, result in self.coordinate_gradients(tile, samples, slopes).items():
                        if name in found:
                            _store(result, found[name][tile.place])
            if grad_table is not None:
                found[self.image_name][run.images].copy_(self.image_in(grad_table, run.call))

    def _runs(self, call: CallT, stored_depth: int) -> Iterator[Run[CallT]]:
        """``stored_depth`` is how many channels of each sample the buffer must hold."""
        output_size = self._output_size(call)
        pixels = call.input.shape[0] * math.prod(output_size)
        rank = self.rank(call)
        samples = by_name(call)[self.positions_name].numel() // rank
        values_per_sample = stored_depth + _VALUES_PER_CORNER * 2**rank
        values = samples * values_per_sample + math.prod(call.output_shape)
        cuts = cut(call.input, output_size, values_per_pixel=values // pixels)
        for images in cuts.runs:
            run_call = call._replace(**{self.image_name: call.input[images]})
            table = self.table(run_call)
            yield Run(run_call, table, images, self._tiles(run_call, table, images, cuts.blocks))

    def _tiles(
        self, run_call: CallT, table: Tensor, images: slice, blocks: Sequence[Place]
    ) -> Iterator[Tile[CallT]]:
        given = by_name(run_call)
        names = [name for name in (self.positions_name, self.scale_name) if name in given]
        all_channels = slice(None)
        for block in blocks:
            place = (images, all_channels, *block) if self.channels_first else (images, *block)
            tile_call = run_call._replace(**{name: given[name][place] for name in names})
            origin = tuple(side.start for side in block)
            yield Tile(tile_call, table, origin, place)

    def _output_size(self, call: CallT) -> Sizes:
        """The output's axes of pixels or queries."""
        shape = call.output_shape
        return shape[2:] if self.channels_first else shape[1:-1]


def _store(values: Tensor, target: Tensor) -> None:
    target.copy_(values.reshape(target.shape))
