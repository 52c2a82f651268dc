"""The levels' heights and widths, which may come as a list or on a device."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deform_compat.core import torch_state
from deform_compat.core.arguments import MOST_POINTS, ArgumentTypeError, Sizes, as_int, check_rank
from deform_compat.core.device import device_of

VALUE_AXES = "[batch, pixels of all levels, heads, channels]"
MOST_SIDE = 2**22  # past it, a float32 location cannot tell pixels apart
_MOST_REMEMBERED = 4096
_checked: set[tuple[Any, ...]] = set()


def read_levels(shapes: Tensor, value: Tensor) -> tuple[Sizes, ...]:
    """Checked. It waits for the tensor's device, unless they came as a list."""
    return _fitting(vars(shapes).get("levels") or shapes.tolist(), value.shape[1])


def is_uploaded(shapes: Tensor) -> bool:
    return "levels" in vars(shapes)


def _fitting(shapes: Sequence[Sequence[Any]], pixels: int) -> tuple[Sizes, ...]:
    levels = tuple(
        (as_int("a level's height", h, 0, MOST_SIDE), as_int("a level's width", w, 0, MOST_SIDE))
        for h, w in shapes
    )
    if (total := sum(height * width for height, width in levels)) != pixels:
        raise RuntimeError(
            f"spatial_shapes is {list(levels)}, which makes {total} pixels, but value has "
            f"{pixels}. It must list the (height, width) of each level that value was joined from."
        )
    return levels


def check_once(shapes: Tensor, value: Tensor) -> None:
    """On an accelerator, only the first call with so many levels and pixels waits to be checked."""
    if torch_state.is_capturing() or not torch_state.is_ordinary(shapes):
        return
    key = (shapes.device, shapes.shape[0], value.shape[1])
    if shapes.is_cpu or not (key in _checked or device_of(shapes).is_capturing()):
        with torch_state.transforms_suspended():
            read_levels(shapes, value)
        if len(_checked) >= _MOST_REMEMBERED:
            _checked.clear()
        _checked.add(key)


def as_tensor(shapes: Any, value: Any) -> Any:
    """On value's device. What cannot be converted is left for validation to report."""
    if not isinstance(value, Tensor):
        return shapes
    check_rank("value", value, VALUE_AXES)
    if isinstance(shapes, Tensor):
        if shapes.dim() and not torch_state.is_recording():
            as_int("the number of levels", shapes.shape[0], 0, MOST_POINTS)
        if not _is_free_to_read(shapes):
            return shapes if shapes.device == value.device else shapes.to(value.device)
        shapes = shapes.tolist()
    if not isinstance(shapes, (list, tuple)) and hasattr(shapes, "tolist"):
        shapes = shapes.tolist()  # NumPy's
    if not isinstance(shapes, (list, tuple)) or not all(_is_pair(level) for level in shapes):
        raise ArgumentTypeError(
            f"spatial_shapes must be a tensor or a list of (height, width), got {shapes!r}"
        )
    if not torch_state.is_recording():
        return _uploaded(_fitting(shapes, value.shape[1]), value.device)
    sizes = [size for level in shapes for size in level]
    if any(isinstance(size, Tensor) for size in sizes):  # as sizes are under torch.jit.trace
        parts = [torch.as_tensor(size).to(value.device, torch.int64) for size in sizes]
        return torch.stack(parts).reshape(-1, 2)
    if not torch_state.is_dynamo_tracing():
        with torch_state.untraced():
            known = torch_state.example_sizes([value.shape[1], *sizes])
        if known:
            _fitting(list(zip(known[1::2], known[2::2])), known[0])
    return torch.tensor(sizes, dtype=torch.int64, device=value.device).reshape(-1, 2)


def _is_free_to_read(shapes: Tensor) -> bool:
    is_ordinary = torch_state.is_ordinary_eager((shapes,))
    if not is_ordinary or not shapes.is_cpu or shapes.is_floating_point():
        return False
    return shapes.layout == torch.strided and not torch_state.missing_bytes(shapes)


def _is_pair(level: Any) -> bool:
    if isinstance(level, (list, tuple)):
        return len(level) == 2
    return getattr(level, "shape", None) == (2,)


@functools.lru_cache(maxsize=_MOST_REMEMBERED)  # a copy to a device would wait for it
def _uploaded(levels: tuple[Sizes, ...], device: torch.device) -> Tensor:
    _checked.add((device, len(levels), sum(height * width for height, width in levels)))
    with torch.inference_mode(False):  # autograd may save it later
        shapes = torch.tensor(levels, dtype=torch.int64, device=device).reshape(-1, 2)
    vars(shapes)["levels"] = levels
    return shapes
