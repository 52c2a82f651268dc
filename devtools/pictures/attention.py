"""Trains one layer of deformable attention, and draws what one query reads on each level."""

from __future__ import annotations

from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import deform_compat
from examples.sampling_points import photograph, small_network, train_to_denoise

SHRINKS = (2, 4, 8)  # Each level is the image, made this many times smaller.
POINTS = 4
QUERY = (30, 52)


def levels_of(image: Tensor) -> list[Tensor]:
    return [nn.functional.avg_pool2d(image, shrink) for shrink in SHRINKS]


class Denoiser(nn.Module):
    """Each pixel is a query with one head, and the values are the colours of the levels."""

    def __init__(self) -> None:
        super().__init__()
        self.offset = small_network(outputs=len(SHRINKS) * POINTS * 3)  # x, y and a weight

    def samples(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """The locations and the weights."""
        height, width = image.shape[2:]
        predicted = self.offset(image).permute(0, 2, 3, 1)
        predicted = predicted.reshape(1, height * width, 1, len(SHRINKS), POINTS, 3)
        centres = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1) + 0.5
        # As in Deformable-DETR, the points start spread out, by each level's own pixels.
        corners = torch.tensor([[-1, -1], [1, -1], [-1, 1], [1, 1]])
        moves = (2 * corners + predicted[..., :2]) * torch.tensor(SHRINKS)[:, None, None]
        locations = (centres[:, None, None, None] + moves) / torch.tensor([width, height])
        logits = predicted[..., 2]
        return locations, logits.flatten(-2).softmax(-1).view_as(logits)

    def forward(self, image: Tensor) -> Tensor:
        levels = levels_of(image)
        value = torch.cat([level.flatten(2) for level in levels], 2).transpose(1, 2)[:, :, None]
        shapes = [level.shape[2:] for level in levels]
        output = deform_compat.deform_attention(value, shapes, *self.samples(image))
        return output.transpose(1, 2).reshape(image.shape)


def draw(path: Path) -> None:
    torch.manual_seed(0)
    image, model = photograph(), Denoiser()
    train_to_denoise(model, image, penalty=3e-3)
    height, width = image.shape[2:]
    row, column = QUERY
    with torch.no_grad():
        locations, weights = (part[0, row * width + column, 0] for part in model.samples(image))

    figure = Figure(figsize=(9, 2.6), layout="constrained")
    panels = figure.subplots(1, len(SHRINKS))
    for number, (axes, level) in enumerate(zip(panels, levels_of(image))):
        axes.imshow(level[0].permute(1, 2, 0), extent=(0, 1, 1, 0), aspect=height / width)
        areas = 15 + 300 * weights[number]
        axes.scatter(*locations[number].T, s=areas, color="cyan", edgecolors="black")
        axes.scatter((column + 0.5) / width, (row + 0.5) / height, s=110, color="white", marker="+")
        axes.set_title("Level {}: {} by {} pixels".format(number + 1, *level.shape[2:]))
        axes.set_axis_off()
    figure.savefig(path, dpi=100)
