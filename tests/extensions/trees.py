"""Small stand-ins for other people's projects, written to a folder on the path."""

import importlib
import sys
import textwrap
from contextlib import contextmanager
from typing import NamedTuple


@contextmanager
def planted(folder):
    """Gives ``plant(path, text)``, which returns the module's name. Whatever shares a top-level
    name with a planted file is out of ``sys.modules`` until the end."""
    hidden, tops = {}, set()

    def take_out(names):
        return {n: sys.modules.pop(n) for n in list(sys.modules) if n.split(".")[0] in names}

    def plant(path, text=""):
        name = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        hidden.update(take_out({name.split(".")[0]} - tops))
        tops.add(name.split(".")[0])
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(textwrap.dedent(text))
        importlib.invalidate_caches()
        return name

    sys.path.insert(0, str(folder))
    try:
        yield plant
    finally:
        sys.path.remove(str(folder))
        take_out(tops)
        sys.modules.update(hidden)


def binding(*names, module="TORCH_EXTENSION_NAME"):
    """An extension's C++ source that binds these names, and cannot be compiled."""
    lines = "".join(f'  m.def("{name}", &{name}, "{name}");\n' for name in names)
    return f"#error unbuildable\nPYBIND11_MODULE({module}, m) {{\n{lines}}}\n"


# Every copy of attention comes down to this.
_SAMPLING = """
import torch
from torch import Tensor, nn
from typing import List, Tuple

calls = []

def sample_maps(
    maps: List[Tensor], levels: List[Tuple[int, int]], locations, weights, points: List[int]
):
    images, heads, depth, _ = maps[0].shape
    parts, point = [], 0
    for image, (height, width), count in zip(maps, levels, points):
        grid = locations[:, :, :, point : point + count].transpose(1, 2).flatten(0, 1) * 2 - 1
        found = nn.functional.grid_sample(
            image.reshape(-1, depth, height, width), grid, align_corners=False
        )
        share = weights[:, :, :, point : point + count].transpose(1, 2).flatten(0, 1)
        parts.append((found * share[:, None]).sum(3))
        point = point + count
    total = torch.stack(parts).sum(0)
    return total.reshape(images, heads * depth, -1).transpose(1, 2).contiguous()

def sample(value, levels: List[Tuple[int, int]], locations, weights, points: List[int]):
    maps, pixel = [], 0
    for height, width in levels:
        maps.append(value[:, pixel : pixel + height * width].permute(0, 2, 3, 1))
        pixel = pixel + height * width
    return sample_maps(maps, levels, locations, weights, points)

def evenly(value, shapes, locations, weights):
    levels = [(int(height), int(width)) for height, width in shapes]
    locations, weights = locations.flatten(3, -2), weights.flatten(3)
    points = [weights.shape[3] // len(levels)] * len(levels)
    return sample(value, levels, locations, weights, points)
"""
_FUNCTIONS = {
    "usual": """
def NAME(value, value_spatial_shapes, sampling_locations, attention_weights):
    "Their own words."
    return evenly(value, value_spatial_shapes, sampling_locations, attention_weights)
""",
    "with_points": """
def NAME(
    value, value_spatial_shapes: List[Tuple[int, int]], sampling_locations, attention_weights,
    num_points_list: List[int], method: str = "default",
):
    if method != "default":
        sampling_locations = sampling_locations.round()
    return sample(
        value, value_spatial_shapes, sampling_locations, attention_weights, num_points_list
    )

class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.core = NAME
""",
    "rfdetr": """
def NAME(
    value, value_spatial_shapes, sampling_locations, attention_weights, value_spatial_shapes_hw=None
):
    shapes = value_spatial_shapes_hw or value_spatial_shapes
    return evenly(value.permute(0, 3, 1, 2), shapes, sampling_locations, attention_weights)
""",
    "pixels_last": """
def NAME(value, value_spatial_shapes, sampling_locations, attention_weights):
    return evenly(
        value.permute(0, 3, 1, 2), value_spatial_shapes, sampling_locations, attention_weights
    )
""",
    "by_level": """
def NAME(value, value_spatial_shapes, sampling_locations, attention_weights, num_points_list):
    return sample_maps(
        value, value_spatial_shapes, sampling_locations, attention_weights, num_points_list
    )
""",
    "either": """
def NAME(
    value, value_spatial_shapes, sampling_locations, attention_weights, num_points_list,
    value_shape="default",
):
    rest = value_spatial_shapes, sampling_locations, attention_weights, num_points_list
    return sample(value, *rest) if value_shape == "reshape" else sample_maps(value, *rest)
""",
    "method": """
class MultiScaleDeformableAttention(nn.Module):
    def forward(
        self, value, value_spatial_shapes, value_spatial_shapes_list, level_start_index,
        sampling_locations, attention_weights, im2col_step,
    ):
        return evenly(value, value_spatial_shapes_list, sampling_locations, attention_weights)
""",
}


class Copy(NamedTuple):
    kind: str
    function: str
    module: str = "my_net.ops.func"


COPIES = {
    copy.kind: copy
    for copy in (
        Copy("usual", "multi_scale_deformable_attn_pytorch"),
        Copy("with_points", "multi_scale_deformable_attention_v2"),
        Copy("rfdetr", "ms_deform_attn_core_pytorch"),
        Copy("pixels_last", "ms_deform_attn_core_pytorch"),
        Copy("by_level", "deformable_attention_core_func_v2"),
        Copy("either", "deformable_attention_core_func_v2"),  # as DEIM's
        Copy("method", "MultiScaleDeformableAttention.forward"),
    )
}


def source_of(copy):
    return _SAMPLING + _FUNCTIONS[copy.kind].replace("NAME", copy.function)


def plant_attention(plant, copy, edit=("", "")):
    """A package that has the copy, with one piece of its text replaced."""
    parts = copy.module.split(".")
    for depth in range(1, len(parts)):
        plant("/".join([*parts[:depth], "__init__.py"]))
    assert edit[0] in source_of(copy)
    return plant("/".join(parts) + ".py", source_of(copy).replace(*edit))
