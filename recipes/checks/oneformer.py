import torch
from detectron2.layers import ShapeSpec
from oneformer.modeling.pixel_decoder.msdeformattn import MSDeformAttnPixelDecoder

from recipes.comparison import compare

shapes = {f"res{n}": ShapeSpec(channels=8 * 2**n, stride=2**n) for n in range(2, 6)}
layers = {"transformer_dim_feedforward": 1024, "transformer_enc_layers": 6, "transformer_nheads": 8}
model = MSDeformAttnPixelDecoder(
    shapes,
    **layers,
    transformer_dropout=0.0,
    transformer_in_features=list(shapes)[1:],
    conv_dim=256,
    mask_dim=256,
    norm="GN",
    common_stride=4,
)
maps = {k: torch.randn(1, s.channels, 64 // s.stride, 96 // s.stride) for k, s in shapes.items()}
compare("the pixel decoder", model, lambda: model.forward_features(maps))
