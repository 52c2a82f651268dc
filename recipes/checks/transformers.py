import inspect
from importlib import import_module
from operator import attrgetter

import torch
import transformers as hf

import deform_compat
from deform_compat.names import FAST, foreign
from deform_compat.operators.attention import ATTENTION
from deform_compat.rebinding import arguments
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

rows, served = [row for row in foreign(FAST) if row.ending.startswith("transformers.")], 0
for module, name in [(row.ending, row.function) for row in rows]:
    function, before = attrgetter(name)(import_module(module)), deform_compat.stats()
    ranks = (5, 4) if name.endswith("v2") else (6, 5)
    given = arguments.write(ATTENTION.sample(points=4), (*ranks, False), channels_first=False)
    function(*[given[parameter] for parameter in inspect.signature(function).parameters])
    served += deform_compat.stats() != before
require(served == len(rows), f"the functions of {served} of its {len(rows)} models come to us")
