import inspect
import re
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import torch
import transformers as hf

import deform_compat
from deform_compat.names import ATTENTION_COPIES
from deform_compat.operators.attention import ATTENTION
from recipes.comparison import awakened, compare, image, require

pixels = {"pixel_values": image(96, 128)}
words = {**pixels, "input_ids": torch.tensor([[101, 400, 1012, 500, 1012, 102]])}
resnet = hf.ResNetConfig(depths=[1] * 4, out_indices=[2, 3, 4])
swin = {"embed_dim": 24, "depths": [1] * 4}
layers = {"encoder_layers": 2, "decoder_layers": 2, "num_queries": 20}
MODELS = {
    "DeformableDetr": ({"backbone_config": resnet}, pixels),
    "Mask2Former": ({"backbone_config": hf.SwinConfig(**swin, out_indices=[1, 2, 3, 4])}, pixels),
    "GroundingDino": (
        {
            "backbone_config": hf.SwinConfig(**swin, out_indices=[2, 3, 4]),
            "text_config": hf.BertConfig(num_hidden_layers=1, vocab_size=1100).to_dict(),
        },
        words,
    ),
    "RTDetr": ({}, pixels),
    "RTDetrV2": ({}, pixels),
    "DFine": ({"decoder_n_points": [3, 6, 3]}, pixels),
}
for name, (options, inputs) in MODELS.items():
    model = getattr(hf, f"{name}Model")(getattr(hf, f"{name}Config")(**layers, **options))
    key = "transformer_decoder_last_hidden_state" if name == "Mask2Former" else "last_hidden_state"
    compare(name, awakened(model), lambda: model(**inputs)[key])  # noqa: B023 - it is called at once


def arguments_by_name(is_flat):
    """For every parameter that one of its attention functions has."""
    value, shapes, locations, weights = ATTENTION.sample(points=4).tensors
    if not is_flat:
        locations = locations.unflatten(3, (3, 4))
        weights = weights.unflatten(3, (3, 4))
    return {
        "self": None,
        "value": value,
        "value_spatial_shapes": shapes.tolist(),
        "value_spatial_shapes_list": shapes.tolist(),
        "level_start_index": None,
        "sampling_locations": locations,
        "attention_weights": weights,
        "im2col_step": None,
        "num_points_list": [4, 4, 4],
        "method": "default",
    }


def comes_to_us(file, name):
    module = import_module(f"transformers.models.{file.parent.name}.{file.stem}")
    function = attrgetter(name)(module)
    given = arguments_by_name(is_flat=name.endswith("v2"))
    before = deform_compat.stats()
    function(*[given[parameter] for parameter in inspect.signature(function).parameters])
    return deform_compat.stats() != before


# This tries each model whose source, in this release, has a function of a known name.
served = []
for file in sorted(Path(hf.__file__).parent.glob("models/*/modeling_*.py")):
    source = file.read_text("utf-8")
    for name in ATTENTION_COPIES:
        top_level_name = name.partition(".")[0]
        if re.search(rf"^(def|class) {top_level_name}\(", source, re.MULTILINE):
            served.append(comes_to_us(file, name))
require(
    served and all(served), f"the functions of {sum(served)} of its {len(served)} models come to us"
)
