"""The levels' heights and widths, which may come as a list or as a tensor on a device.

To read a tensor on an accelerator is to wait for it. So a tensor that we make from a list carries
that list along, and a tensor of the user's is read only once.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deform_compat.core import differentiation, tensor_kinds, torch_state
from deform_compat.core.arguments import MOST_POINTS, ArgumentTypeError, Sizes, as_int, check_rank
from deform_compat.core.device import device_of

VALUE_AXES = "[batch, pixels of all levels, heads, channels]"
MOST_SIDE = 2**22  # Past it, a float32 location cannot tell pixels apart.
_MOST_REMEMBERED = 4096
_CARRIED_LIST = "levels"  # The attribute in which our own tensors carry their values.


class _Checked(NamedTuple):
    device: torch.device
    levels: int
    pixels: int


_checked: set[_Checked] = set()


def read_levels(shapes: Tensor, value: Tensor) -> tuple[Sizes, ...]:
    """Each level's checked (height, width). It waits for the device, unless they came as a list."""
    levels = vars(shapes).get(_CARRIED_LIST) or shapes.tolist()
    return _checked_levels(levels, pixels=value.shape[1])


def is_uploaded(shapes: Tensor) -> bool:
    """Whether we made the tensor from a list, so that reading it is free."""
    return _CARRIED_LIST in vars(shapes)


def _checked_levels(shapes: Iterable[Sequence[object]], pixels: int) -> tuple[Sizes, ...]:
    levels = tuple(
        (
            as_int("a level's height", height, minimum=0, maximum=MOST_SIDE),
            as_int("a level's width", width, minimum=0, maximum=MOST_SIDE),
        )
        for height, width in shapes
    )
    total = _count_pixels(levels)
    if total != pixels:
        raise RuntimeError(
            f"spatial_shapes is {list(levels)}, which makes {total} pixels, but value has "
            f"{pixels}. It must list the (height, width) of each level that value was joined from."
        )
    return levels


def _count_pixels(levels: Iterable[Sizes]) -> int:
    return sum(height * width for height, width in levels)


def check_once(shapes: Tensor, value: Tensor) -> None:
    """On an accelerator, only the first call with so many levels and pixels waits to be checked."""
    if torch_state.is_capturing() or not tensor_kinds.is_ordinary(shapes):
        return
    kind = _Checked(shapes.device, levels=shapes.shape[0], pixels=value.shape[1])
    if not shapes.is_cpu and (kind in _checked or device_of(shapes).is_capturing_launches()):
        return
    with differentiation.transforms_suspended():
        read_levels(shapes, value)
    if len(_checked) >= _MOST_REMEMBERED:
        _checked.clear()
    _checked.add(kind)


def as_tensor(shapes: Any, value: object) -> Tensor:
    """The user's ``spatial_shapes``, in any of its forms, as a tensor on value's device."""
    if not isinstance(value, Tensor):
        return shapes  # type: ignore[no-any-return]  # Validation reports the value first.
    check_rank("value", value, VALUE_AXES)
    if isinstance(shapes, Tensor):
        if shapes.dim() and not torch_state.is_recording():
            as_int("the number of levels", shapes.shape[0], minimum=0, maximum=MOST_POINTS)
        if not _is_free_to_read(shapes):
            return shapes if shapes.device == value.device else shapes.to(value.device)
    if not isinstance(shapes, (list, tuple)) and hasattr(shapes, "tolist"):
        shapes = shapes.tolist()  # A tensor, or NumPy's array.
    if not isinstance(shapes, (list, tuple)) or not all(_is_pair(level) for level in shapes):
        raise ArgumentTypeError(
            f"spatial_shapes must be a tensor or a list of (height, width), got {shapes!r}"
        )
    if torch_state.is_recording():
        return _in_graph(shapes, value)
    return _uploaded(_checked_levels(shapes, pixels=value.shape[1]), value.device)


def _in_graph(shapes: Sequence[Sequence[int]], value: Tensor) -> Tensor:
    """Makes the tensor by operators that a tracer records, so that the sizes may vary."""
    sizes = [size for level in shapes for size in level]
    if any(isinstance(size, Tensor) for size in sizes):  # Under torch.jit.trace, sizes are tensors.
        parts = [torch.as_tensor(size).to(value.device, torch.int64) for size in sizes]
        return torch.stack(parts).reshape(-1, 2)
    if not torch_state.is_dynamo_tracing():  # Its graph's operator checks them.
        with torch_state.untraced():
            known = torch_state.example_sizes([value.shape[1], *sizes])
        if known:
            pixels, *sides = known
            heights = sides[0::2]
            widths = sides[1::2]
            _checked_levels(zip(heights, widths), pixels)
    return torch.tensor(sizes, dtype=torch.int64, device=value.device).reshape(-1, 2)


def _is_free_to_read(shapes: Tensor) -> bool:
    """Whether it holds integers in the CPU's memory, and no tracer would miss the read."""
    is_ordinary = tensor_kinds.is_ordinary_eager((shapes,))
    if not is_ordinary or not shapes.is_cpu or shapes.is_floating_point():
        return False
    return shapes.layout == torch.strided and not tensor_kinds.missing_bytes(shapes)


def _is_pair(level: object) -> bool:
    if isinstance(level, (list, tuple)):
        return len(level) == 2
    return getattr(level, "shape", None) == (2,)


@functools.lru_cache(maxsize=_MOST_REMEMBERED)  # Each copy to a device would wait for it.
def _uploaded(levels: tuple[Sizes, ...], device: torch.device) -> Tensor:
    _checked.add(_Checked(device, levels=len(levels), pixels=_count_pixels(levels)))
    with torch.inference_mode(False):  # A later call may have autograd save it.
        shapes = torch.tensor(levels, dtype=torch.int64, device=device).reshape(-1, 2)
    vars(shapes)[_CARRIED_LIST] = levels
    return shapes
