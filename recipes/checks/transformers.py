import inspect
import itertools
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
    key = "transformer_decoder_last_hidden_state" if "Mask" in name else "last_hidden_state"
    compare(name, awakened(model), lambda: model(**inputs)[key])  # noqa: B023 - it is called at once


def _arguments(is_flat: bool) -> dict[str, object]:
    value, shapes, *samples = ATTENTION.sample(points=4).tensors
    locations, weights = samples if is_flat else [one.unflatten(3, (3, 4)) for one in samples]
    return {
        **dict.fromkeys(("self", "level_start_index", "im2col_step")),
        **dict.fromkeys(("value_spatial_shapes", "value_spatial_shapes_list"), shapes.tolist()),
        "value": value,
        "sampling_locations": locations,
        "attention_weights": weights,
        "num_points_list": [4, 4, 4],
        "method": "default",
    }


# Each model that has a function of a known name, found in the release's source.
served, root = [], Path(hf.__file__).parent
for file, name in itertools.product(sorted(root.glob("models/*/modeling_*.py")), ATTENTION_COPIES):
    if re.search(rf"^(def|class) {name.partition('.')[0]}\(", file.read_text("utf-8"), re.M):
        module = import_module(f"transformers.models.{file.parent.name}.{file.stem}")
        function, before = attrgetter(name)(module), deform_compat.stats()
        given = _arguments(is_flat=name.endswith("v2"))
        function(*[given[parameter] for parameter in inspect.signature(function).parameters])
        served.append(deform_compat.stats() != before)
require(
    set(served) == {True}, f"the functions of {sum(served)} of its {len(served)} models come to us"
)
