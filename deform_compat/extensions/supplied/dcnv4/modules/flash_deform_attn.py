"""``DCNv4.modules.flash_deform_attn``. Attributes have upstream's names, for checkpoints."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from ..functions import FlashDeformAttnFunction


class FlashDeformAttn(nn.Module):
    """Deformable-DETR's attention layer. As upstream's, it rounds its locations to float16."""

    def __init__(
        self, d_model: int = 256, n_levels: int = 4, n_heads: int = 8, n_points: int = 4
    ) -> None:
        super().__init__()
        if n_heads < 1 or d_model % n_heads:
            raise ValueError(f"d_model must be a multiple of n_heads, got {d_model} and {n_heads}")
        self.d_model = d_model
        self.n_levels = n_levels
        self.n_heads = n_heads
        self.n_points = n_points
        self.im2col_step = 64
        samples = n_heads * n_levels * n_points
        self.sampling_offsets = nn.Linear(d_model, 2 * samples)
        self.attention_weights = nn.Linear(d_model, samples)
        self.value_proj = nn.Linear(d_model, d_model)
        self.output_proj = nn.Linear(d_model, d_model)
        self._reset_parameters()

    @torch.no_grad()
    def _reset_parameters(self) -> None:
        """Each head starts looking its own way, with its nth point on a square of radius n."""
        for parameter in self.parameters():
            parameter.zero_()
        for projection in (self.value_proj, self.output_proj):
            nn.init.xavier_uniform_(projection.weight)
        angles = torch.arange(self.n_heads) * (math.tau / self.n_heads)
        on_a_circle = torch.stack([angles.cos(), angles.sin()], dim=1)
        on_a_square = nn.functional.normalize(on_a_circle, p=math.inf)
        radii = torch.arange(1, self.n_points + 1)
        bias = self.sampling_offsets.bias.view(self.n_heads, self.n_levels, self.n_points, 2)
        bias.copy_(on_a_square[:, None, None] * radii[:, None])

    def forward(
        self,
        query: Tensor,
        reference_points: Tensor,
        input_flatten: Tensor,
        input_spatial_shapes: Tensor,
        input_level_start_index: Tensor,
        input_padding_mask: Tensor | None = None,
    ) -> Tensor:
        """``reference_points`` is ``[N, Q, levels, 2]``, or boxes with a width and height too."""
        value = self.value_proj(input_flatten)
        if input_padding_mask is not None:
            value = value.masked_fill(input_padding_mask.unsqueeze(2), 0)
        locations = self._locations(query, reference_points, input_spatial_shapes).half()
        logits = self._by_head(self.attention_weights(query))
        # Under autocast to bfloat16, ``cat`` would refuse a float16 tensor.
        dtype = torch.promote_types(locations.dtype, logits.dtype)
        packed = torch.cat([locations.to(dtype), logits.to(dtype)], dim=3)
        attended = FlashDeformAttnFunction.apply(
            self._by_head(value),
            input_spatial_shapes,
            input_level_start_index,
            packed,
            self.im2col_step,
            self.n_points,
        )
        output: Tensor = self.output_proj(attended)
        return output

    def _by_head(self, tensor: Tensor) -> Tensor:
        """``unflatten`` would fix the other sizes in an ONNX file, with ``dynamo=False``."""
        images, count, channels = tensor.shape
        return tensor.reshape(images, count, self.n_heads, channels // self.n_heads)

    def _locations(self, query: Tensor, reference_points: Tensor, spatial_shapes: Tensor) -> Tensor:
        """``[N, Q, heads, levels * points * 2]``."""
        axes = (self.n_heads, self.n_levels, self.n_points, 2)
        # The batch and the queries share an axis, since Core ML takes no tensor with six.
        images, queries, _ = query.shape
        offsets: Tensor = self.sampling_offsets(query).reshape(images * queries, *axes)
        anchors = reference_points.expand(images, queries, -1, -1).flatten(0, 1)[:, None, :, None]
        if anchors.shape[4] == 4:  # An offset of n_points reaches the edge of its box.
            offsets = offsets / self.n_points * anchors[..., 2:] / 2
        elif anchors.shape[4] == 2:  # An offset is in its level's pixels.
            offsets = offsets / spatial_shapes.flip(1).unsqueeze(1)
        else:
            raise ValueError(f"a reference point has 2 or 4 values, got {anchors.shape[4]}")
        by_head = (images, queries, self.n_heads, self.n_levels * self.n_points * 2)
        return (anchors[..., :2] + offsets).reshape(by_head)
