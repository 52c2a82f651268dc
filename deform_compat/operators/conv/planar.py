"""Convolutions in one and three dimensions as ones in two, which every back end can run."""

from typing import Any

import torch
from torch import Tensor

from deform_compat.core.cutting import ceil_div, split
from deform_compat.core.dtypes import working_dtype
from deform_compat.operators.base import Gradients, converted
from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.conv.decomposition import axes_of
from deform_compat.operators.gather import FAR
from deform_compat.operators.window import Window

MOST_ROWS = 2**23  # a float32 offset can then name any of them
_SHORT_SIDE = 128


def _is_cut_along_height(depth: int, height: int) -> bool:
    return height > max(depth, _SHORT_SIDE)


def least_rows(depth: int, height: int) -> int:
    """Of a volume's 2-D form, in which a row of zeros follows each slice. A window may add more."""
    return depth * height + (height if _is_cut_along_height(depth, height) else depth)


class Line:
    """An image of one row."""

    def __init__(self, call: ConvCall) -> None:
        self.call, self.rows, self.output_rows, self.copies = call, 1, 1, 1
        self.along_rows = (1, 1, 0, 1)  # the window's kernel, stride, padding and dilation

    def outline(self) -> ConvCall:
        """The 2-D call, with no memory behind its tensors."""
        call, exact = self.call, working_dtype(self.call.input.dtype)
        window = Window(*[(row, sizes[-1]) for row, sizes in zip(self.along_rows, call.window)])
        images, channels, *_, width = call.input.shape
        grid = (self.output_rows, call.output_size[-1])
        samples, one = call.offset_groups * call.taps * self.copies, call.input.new_empty(())
        has_mask = call.mask is not None or self.copies > 1
        return call._replace(
            input=one.expand(images, channels, self.rows, width),
            offset=one.to(exact).expand(images, 2 * samples, *grid),
            weight=one.expand(*call.weight.shape[:2], *window.kernel),
            mask=one.to(exact).expand(images, samples, *grid) if has_mask else None,
            window=window,
        )

    def planar(self, reads_edge: bool) -> ConvCall:
        """``reads_edge`` keeps the samples at exactly -1, which have a slope but no value."""
        call = converted(self.call, lambda t: t if t is self.call.bias else t.unsqueeze(2))
        offset = torch.stack([torch.zeros_like(call.offset), call.offset], dim=2).flatten(1, 2)
        return call._replace(offset=offset, window=self.outline().window)

    def outputs(self, maps: Tensor) -> Tensor:
        """The part of the 2-D call's maps that counts, as a view."""
        return maps[:, :, 0]

    def gradients(self, found: Gradients) -> Gradients:
        found = {name: t if name == "bias" else t[:, :, 0] for name, t in found.items()}
        return found | ({"offset": found["offset"][:, 1::2]} if "offset" in found else {})


class Volume(Line):
    """The slices lie one below another, with zeros between. Each tap reads two, through two masks.

    An offset then counts the rows of the slices that it crosses, which costs its fraction some
    bits. So a volume with tall slices is cut along its height instead.
    """

    def __init__(self, call: ConvCall) -> None:
        (depth, height, _), (kd, kh, _) = call.image_size, call.window.kernel
        self.call, self.copies = call, 2
        self.across, self.along = (1, 0) if _is_cut_along_height(depth, height) else (0, 1)
        self.slices, rows = call.image_size[self.across], call.image_size[self.along] + 1
        outputs = call.output_size[self.along]
        step = max(rows // outputs, 1)
        self.output_pitch = max(outputs, ceil_div(rows, step))
        self.pitch = self.output_pitch * step
        self.output_rows = call.output_size[self.across] * self.output_pitch
        # A window that gives just so many rows, and stays near the real one.
        stride = step * max(min(call.window.stride[self.across], self.slices), 1)
        kernel, spare = 2 * kd * kh, self.slices * self.pitch - (self.output_rows - 1) * stride - 1
        dilation = max(ceil_div(spare, kernel - 1), 1)
        padding, odd = divmod(dilation * (kernel - 1) - spare, 2)
        self.rows = self.slices * self.pitch + odd
        self.along_rows = (kernel, stride, padding, dilation)

    def longest_offset(self) -> float:
        moved = self.call.offset.detach().cpu().nan_to_num().abs()
        return self.pitch * min(float(moved.max()) if moved.numel() else 0, self.slices)

    def outputs(self, maps: Tensor) -> Tensor:
        return self._unstacked(maps, self.call.output_size, self.output_pitch)

    def _unstacked(self, maps: Tensor, size: Any, pitch: int) -> Tensor:
        slices = maps[:, :, : size[self.across] * pitch].unflatten(2, (size[self.across], pitch))
        return torch.transpose(slices[:, :, :, : size[self.along]], 2, 2 + self.across)

    def _by_group(self, maps: Tensor) -> Tensor:
        return torch.unflatten(maps, 1, (self.call.offset_groups, -1)).flatten(0, 1)

    def _copies(self, maps: Tensor) -> list[Tensor]:
        both = self.outputs(self._by_group(maps))
        return split(both, [both.shape[1] // 2] * 2, 1)

    def planar(self, reads_edge: bool) -> ConvCall:
        call, outline = self.call, self.outline()
        flat = outline._replace(
            input=outline.input.new_zeros(outline.input.shape),
            offset=outline.offset.new_full(outline.offset.shape, -FAR),
            weight=torch.cat([call.weight.flatten(2, 3)] * 2, dim=2),
            mask=outline.offset.new_zeros(outline.offset[:, ::2].shape),
        )
        self._unstacked(flat.input, call.image_size, self.pitch).copy_(call.input)
        self.mask = 1 if call.mask is None else self._by_group(call.mask)
        _, _, _, _, mask = flat.tensors
        rows, self.share = self._rows(reads_edge)
        shares = 1 - self.share, self.share
        for pairs, masks, y, share in zip(*map(self._copies, (flat.offset, mask)), rows, shares):
            pairs[:, 0::2].copy_(y)
            pairs[:, 1::2].copy_(self._by_group(call.offset)[:, 2::3])
            masks.copy_(share if call.mask is None else share * self.mask)
        return flat

    def _rows(self, reads_edge: bool) -> tuple[list[Tensor], Tensor]:
        """Each copy's offsets along the rows, and the second one's weight."""
        axes, wholes, rests, beyond = axes_of(self.call, (0, 0, 0)), [], [], []
        for axis in (self.across, self.along):
            start, offset = axes[axis].start, self._by_group(axes[axis].offset)
            low, high = ((end - start).to(offset.dtype) for end in (-1, self.call.image_size[axis]))
            beyond.append((offset < low if reads_edge else offset <= low) | (offset >= high))
            offset = offset.masked_fill(beyond[-1], 0)
            wholes.append(offset.floor())
            rests.append(offset.sub_(wholes[-1]))
        (slices, rows), (share, rest), outside = wholes, rests, torch.logical_or(*beyond)
        (kernel, stride, padding, dilation), device = self.along_rows, rest.device
        width = self.call.window.kernel[2]
        tap = torch.arange(self.call.taps, device=device).reshape(-1, 1, 1, 1) // width * dilation
        output = self.outputs(torch.arange(self.output_rows, device=device).reshape(1, 1, -1, 1))
        start = axes[self.across].start * self.pitch + axes[self.along].start
        start = (start - (output[0] * stride - padding + tap)).to(rest.dtype)
        whole = rows.add_(slices, alpha=self.pitch).add_(start).masked_fill_(outside, -FAR)
        to_next = self.pitch - kernel // 2 * dilation
        # The sum must not round up to the next row, which has another slope.
        eps = torch.finfo(rest.dtype).eps
        room = whole.abs().mul_(-eps).add_(1 - (abs(to_next) + 2) * eps)
        rest = torch.where(rest > room, room, rest).add_(share * 0)  # a NaN counts even outside
        return [whole + rest, whole.add_(to_next).add_(rest)], share

    def gradients(self, found: Gradients) -> Gradients:
        call, found = self.call, dict(found)
        if "input" in found:
            found["input"] = self._unstacked(found["input"], call.image_size, self.pitch)
        if "weight" in found:
            halves = found["weight"].reshape(*call.weight.shape[:2], -1, call.taps)
            found["weight"] = halves.sum(dim=2).reshape(call.weight.shape)
        if "mask" in found:
            first, second = self._copies(found["mask"])
            slope = second - first
            if "offset" in found:
                pairs = torch.add(*self._copies(found["offset"]))
                slopes = [slope * self.mask, pairs[:, 0::2], pairs[:, 1::2]]
                slopes = [slopes[self.across], slopes[self.along], slopes[2]]
                by_tap = torch.stack([slope.flatten(2) for slope in slopes], dim=2)
                found["offset"] = by_tap.view(call.offset.shape)
            if call.mask is not None:
                found["mask"] = first.addcmul(slope, self.share).reshape(call.mask.shape)
        return found


def planar_form(call: ConvCall) -> Line:
    return Line(call) if len(call.window.kernel) == 1 else Volume(call)
