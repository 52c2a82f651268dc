import torch
from detectron2.layers import ShapeSpec
from oneformer.modeling.pixel_decoder.msdeformattn import MSDeformAttnPixelDecoder

from recipes.comparison import compare

shapes = {f"res{stage}": ShapeSpec(channels=8 * 2**stage, stride=2**stage) for stage in range(2, 6)}
model = MSDeformAttnPixelDecoder(
    shapes,
    transformer_dim_feedforward=1024,
    transformer_enc_layers=6,
    transformer_nheads=8,
    transformer_dropout=0.0,
    transformer_in_features=["res3", "res4", "res5"],
    conv_dim=256,
    mask_dim=256,
    norm="GN",
    common_stride=4,
)
maps = {
    name: torch.randn(1, shape.channels, 64 // shape.stride, 96 // shape.stride)
    for name, shape in shapes.items()
}
compare("the pixel decoder", model, lambda: model.forward_features(maps))
