"""Convolutions in one and three dimensions as ones in two, for a kernel that has no other kind.

A *line* is an image of one row.

A *volume* has its slices laid one below another in a single tall image. Only torchvision's and
Huawei's kernels need this, since ours read a volume as it is.

       the 2-D input                      the 2-D output
    +-----------------+  -+            +-----------------+  -+
    | slice 0     a   |   |            | output slice 0  |   |
    |                 |   | pitch      |                 |   | output_pitch
    | 0 0 0 0 0 0 0 0 |  -+            | (unused rows)   |  -+
    | slice 1     b   |                | output slice 1  |
    |                 |                |                 |
    | 0 0 0 0 0 0 0 0 |                | (unused rows)   |
    +-----------------+                +-----------------+

At least one row of zeros follows each slice, so a sample at a slice's top or bottom blends with
zeros, as it should.

A sample between slices 0 and 1 is ``(1 - share) * a + share * b``, where a and b are 2-D samples.
So the 2-D kernel has two *copies* of each tap, with the same weight. The first reads a, the second
reads b, and their masks hold the two shares.

The 2-D window cannot place every tap where it belongs. It only has to give the right number of
output rows. Each offset then makes up the distance from where the window puts its tap.

One float must then hold both a sample's row in the tall image and its fraction of a row. The more
rows there are, the fewer bits are left for the fraction, so only a small volume can go this way.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from deform_compat.core.arguments import Sizes
from deform_compat.core.cutting import ceil_div, split
from deform_compat.core.dtypes import working_dtype
from deform_compat.operators.base import Gradients
from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.conv.decomposition import axes_of
from deform_compat.operators.gather import FAR, Axis
from deform_compat.operators.window import Window

_DEPTH = 0
_HEIGHT = 1


class _RowWindow(NamedTuple):
    """The 2-D window along the rows. Along the columns, it is the real call's."""

    kernel: int
    stride: int
    padding: int
    dilation: int


class PlanarForm(ABC):
    """Turns one call into a 2-D call, and that call's results back."""

    copies: ClassVar[int]  # The 2-D kernel has so many taps for each real one.
    call: ConvCall
    rows: int  # Those of the 2-D input.
    output_rows: int
    row_window: _RowWindow

    @abstractmethod
    def planar(self, reads_edge: bool) -> ConvCall:
        """The 2-D call. ``reads_edge`` keeps the samples at exactly -1, which have only a slope."""

    @abstractmethod
    def outputs(self, maps: Tensor) -> Tensor:
        """Views maps that have the 2-D output's size as maps that have the real output's."""

    @abstractmethod
    def gradients(self, found: Gradients) -> Gradients:
        """The real call's gradients, from those of the call that ``planar`` has made."""

    @property
    def padded_rows(self) -> int:
        """No position or offset along the rows is larger than this."""
        return self.rows + 2 * self.row_window.padding

    def outline(self) -> ConvCall:
        """The 2-D call, with no memory behind its tensors."""
        call = self.call
        window = Window(
            kernel=(self.row_window.kernel, call.window.kernel[-1]),
            stride=(self.row_window.stride, call.window.stride[-1]),
            padding=(self.row_window.padding, call.window.padding[-1]),
            dilation=(self.row_window.dilation, call.window.dilation[-1]),
        )
        images = call.input.shape[0]
        channels = call.input.shape[1]
        output_size = (self.output_rows, call.output_size[-1])
        samples = call.offset_groups * call.taps * self.copies
        coordinate_dtype = working_dtype(call.input.dtype)

        scalar = call.input.new_empty(())
        input = scalar.expand(images, channels, self.rows, call.image_size[-1])
        offset = scalar.to(coordinate_dtype).expand(images, 2 * samples, *output_size)
        weight = scalar.expand(call.weight.shape[0], call.weight.shape[1], *window.kernel)
        mask = None
        if call.mask is not None or self.copies > 1:
            mask = scalar.to(coordinate_dtype).expand(images, samples, *output_size)
        return call._replace(input=input, offset=offset, weight=weight, mask=mask, window=window)


def planar_form(call: ConvCall) -> PlanarForm:
    return Line(call) if len(call.window.kernel) == 1 else Volume(call)


class Line(PlanarForm):
    """Every sample lies on the image's only row: its y offset is zero."""

    copies = 1

    def __init__(self, call: ConvCall) -> None:
        self.call = call
        self.rows = 1
        self.output_rows = 1
        self.row_window = _RowWindow(kernel=1, stride=1, padding=0, dilation=1)

    def planar(self, reads_edge: bool) -> ConvCall:
        call = self.call
        input = call.input.unsqueeze(2)
        offset_x = call.offset.unsqueeze(2)
        weight = call.weight.unsqueeze(2)
        mask = None if call.mask is None else call.mask.unsqueeze(2)
        offset = torch.stack([torch.zeros_like(offset_x), offset_x], dim=2).flatten(1, 2)
        window = self.outline().window
        return call._replace(input=input, offset=offset, weight=weight, mask=mask, window=window)

    def outputs(self, maps: Tensor) -> Tensor:
        return maps[:, :, 0]

    def gradients(self, found: Gradients) -> Gradients:
        gradients = {
            name: gradient if name == "bias" else gradient[:, :, 0]
            for name, gradient in found.items()
        }
        if "offset" in gradients:
            gradients["offset"] = gradients["offset"][:, 1::2]  # Only x is a real offset.
        return gradients


class _SplitOffset(NamedTuple):
    """The real offsets along one axis."""

    whole: Tensor  # Rounded down, but still in floating point.
    rest: Tensor  # From 0 to 1, or NaN.
    is_outside: Tensor  # Where this is True, the other two are zero.


class Volume(PlanarForm):
    """The drawing at the top of this file shows the layout and defines the words.

    A *sample tensor* has a value for each real sample, as [N * offset_groups, taps, Do, Ho, Wo].
    """

    copies = 2

    # ``planar`` leaves these sample tensors for ``gradients``.
    _mask: Tensor | int  # It is 1 if the call has no mask.
    _share: Tensor  # That of each sample's second slice.

    def __init__(self, call: ConvCall) -> None:
        self.call = call
        slices = call.image_size[_DEPTH]

        # The pitch is a whole multiple of the output's, so that one stride suits all the slices.
        least_pitch = call.image_size[_HEIGHT] + 1
        least_output_pitch = call.output_size[_HEIGHT]
        rows_per_output = max(least_pitch // least_output_pitch, 1)
        self.output_pitch = max(least_output_pitch, ceil_div(least_pitch, rows_per_output))
        self.pitch = self.output_pitch * rows_per_output
        self.output_rows = call.output_size[_DEPTH] * self.output_pitch

        # With this stride the window keeps pace with the real one, so the offsets stay short.
        slices_per_output = max(min(call.window.stride[_DEPTH], slices), 1)
        stride = rows_per_output * slices_per_output
        kernel_depth, kernel_height, _ = call.window.kernel
        kernel = self.copies * kernel_depth * kernel_height

        # The dilation and the padding make the window give exactly ``output_rows``.
        stacked_rows = slices * self.pitch
        least_span = stacked_rows - (self.output_rows - 1) * stride - 1
        dilation = max(ceil_div(least_span, kernel - 1), 1)
        overhang = dilation * (kernel - 1) - least_span
        self.row_window = _RowWindow(kernel, stride, padding=overhang // 2, dilation=dilation)
        self.rows = stacked_rows + overhang % 2

    # Views.

    def outputs(self, maps: Tensor) -> Tensor:
        return self._unstacked(maps, self.call.output_size, self.output_pitch)

    def _unstacked(self, maps: Tensor, size: Sizes, pitch: int) -> Tensor:
        """Views [N, C, rows, W] as a volume of this size, without the rows between its slices."""
        count = size[_DEPTH]
        slices = torch.unflatten(maps[:, :, : count * pitch], 2, (count, pitch))
        return slices[:, :, :, : size[_HEIGHT]]

    def _by_group(self, maps: Tensor) -> Tensor:
        """From [N, offset_groups * channels, ...] to [N * offset_groups, channels, ...]."""
        return torch.unflatten(maps, 1, (self.call.offset_groups, -1)).flatten(0, 1)

    def _by_copy(self, maps: Tensor) -> list[Tensor]:
        """Views a contiguous 2-D mask as a sample tensor for each copy. Likewise for offsets."""
        both_copies = self.outputs(self._by_group(maps))
        channels = both_copies.shape[1] // self.copies
        return split(both_copies, [channels] * self.copies, axis=1)

    # From the real call to the 2-D one.

    def planar(self, reads_edge: bool) -> ConvCall:
        call = self.call
        outline = self.outline()
        input = outline.input.new_zeros(outline.input.shape)
        # The unused output rows keep these offsets, and so read nothing.
        offset = outline.offset.new_full(outline.offset.shape, -FAR)
        weight = torch.cat([call.weight.flatten(2, 3)] * self.copies, dim=2)
        mask = outline.offset.new_zeros(outline.offset[:, ::2].shape)

        self._unstacked(input, call.image_size, self.pitch).copy_(call.input)
        self._fill_samples(offset, mask, reads_edge)
        return outline._replace(input=input, offset=offset, weight=weight, mask=mask)

    def _fill_samples(self, offset: Tensor, mask: Tensor, reads_edge: bool) -> None:
        """Writes both copies of each real sample into the 2-D call's offset and mask."""
        call = self.call
        self._mask = 1 if call.mask is None else self._by_group(call.mask)
        axes = axes_of(call, origin=(0, 0, 0))
        z = self._split(axes[_DEPTH], call.image_size[_DEPTH], reads_edge)
        y = self._split(axes[_HEIGHT], call.image_size[_HEIGHT], reads_edge)
        offsets_y = self._offsets_y(axes, z, y)
        self._share = z.rest
        shares = [1 - self._share, self._share]

        copies = zip(self._by_copy(offset), self._by_copy(mask), offsets_y, shares)
        for offset_of_copy, mask_of_copy, offset_y, share in copies:
            offset_of_copy[:, 0::2].copy_(offset_y)
            offset_of_copy[:, 1::2].copy_(self._by_group(call.offset)[:, 2::3])  # x is unchanged.
            mask_of_copy.copy_(share if call.mask is None else share * self._mask)

    def _split(self, axis: Axis, length: int, reads_edge: bool) -> _SplitOffset:
        """A sample outside the volume must be found here: in 2-D it may land in another slice."""
        offset = self._by_group(axis.offset)
        low = (-1 - axis.start).to(offset.dtype)
        high = (length - axis.start).to(offset.dtype)
        is_before = offset < low if reads_edge else offset <= low
        is_outside = is_before | (offset >= high)
        offset = offset.masked_fill(is_outside, 0)
        whole = offset.floor()
        return _SplitOffset(whole, offset.sub_(whole), is_outside)

    def _offsets_y(self, axes: list[Axis], z: _SplitOffset, y: _SplitOffset) -> list[Tensor]:
        """Each copy's 2-D offsets along the rows. To save memory, it overwrites ``y.whole``."""
        is_outside = torch.logical_or(z.is_outside, y.is_outside)
        correction = self._window_correction(axes).to(y.rest.dtype)
        whole = y.whole.add_(z.whole, alpha=self.pitch).add_(correction)
        whole.masked_fill_(is_outside, -FAR)
        # The second copy reads one slice lower, and the window puts it half a kernel lower.
        to_second = self.pitch - self.row_window.kernel // 2 * self.row_window.dilation

        rest = self._exact_in_every_row(y.rest)
        # A NaN share goes into the offset too, since a kernel may skip an outside sample's mask.
        rest.add_(z.rest * 0)

        first = whole + rest
        second = whole.add_(to_second).add_(rest)
        return [first, second]

    def _exact_in_every_row(self, rest: Tensor) -> Tensor:
        """Rounds a fraction of a row so that no later sum, ours or the kernel's, rounds it again.

        A fraction never becomes a whole row, where the slope is another and a slice may end.
        """
        step = torch.finfo(rest.dtype).eps / 2 * 2 ** (self.padded_rows - 1).bit_length()
        rounded = (rest / step).round_().mul_(step).clamp_(step, 1 - step)
        return torch.where(rest > 0, rounded, rest)  # This keeps a zero and a NaN.

    def _window_correction(self, axes: list[Axis]) -> Tensor:
        """The rows from where the 2-D window puts a tap's first copy to where the real one does."""
        window = self.row_window
        device = axes[_HEIGHT].start.device
        kernel_width = self.call.window.kernel[-1]
        tap = torch.arange(self.call.taps, device=device).reshape(-1, 1, 1, 1)
        row_in_window = tap // kernel_width * window.dilation
        output_rows = torch.arange(self.output_rows, device=device).reshape(1, 1, -1, 1)
        output_row = self.outputs(output_rows)  # [1, 1, Do, Ho, 1]
        real_row = axes[_DEPTH].start * self.pitch + axes[_HEIGHT].start
        planar_row = output_row[0] * window.stride - window.padding + row_in_window
        return real_row - planar_row

    # From the 2-D call's gradients to the real ones.

    def gradients(self, found: Gradients) -> Gradients:
        """If ``found`` has the offset's gradient, it must have the mask's too."""
        call = self.call
        gradients = dict(found)
        if "input" in found:
            gradients["input"] = self._unstacked(found["input"], call.image_size, self.pitch)
        if "weight" in found:
            # There is only one copy if the back end has summed the two already.
            out_channels = call.weight.shape[0]
            group_channels = call.weight.shape[1]
            by_copy = found["weight"].reshape(out_channels, group_channels, -1, call.taps)
            gradients["weight"] = by_copy.sum(dim=2).reshape(call.weight.shape)
        if "mask" in found:
            first, second = self._by_copy(found["mask"])
            difference = second - first
            if "offset" in found:
                gradients["offset"] = self._offset_gradient(found["offset"], difference)
            if call.mask is not None:
                blended = first.addcmul(difference, self._share)
                gradients["mask"] = blended.reshape(call.mask.shape)
        return gradients

    def _offset_gradient(self, planar_gradient: Tensor, mask_difference: Tensor) -> Tensor:
        """A move across the slices shifts weight from the first copy's mask to the second's.

        ``mask_difference`` is the gradient of the second mask less that of the first.
        """
        first, second = self._by_copy(planar_gradient)
        both_copies = first + second
        z = mask_difference * self._mask
        y = both_copies[:, 0::2]
        x = both_copies[:, 1::2]
        by_tap = torch.stack([gradient.flatten(2) for gradient in (z, y, x)], dim=2)
        return by_tap.view(self.call.offset.shape)
