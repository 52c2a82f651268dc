"""Draws what one query of deformable attention reads. Its locations and weights are random."""

from __future__ import annotations

from pathlib import Path

import torch
from matplotlib.figure import Figure

from examples.sampling_points import photograph

SHRINKS = (1, 3, 8)  # Each level is the image, made this many times smaller.
SPREADS = (0.1, 0.15, 0.2)  # The points of a coarser level reach further.
POINTS = 4
QUERY = (0.45, 0.42)  # This is (x, y), from 0 to 1.


def draw(path: Path) -> None:
    torch.manual_seed(2)
    image = photograph()
    scores = 0.7 * torch.randn(len(SHRINKS) * POINTS)  # Wider ones would make some dots vanish.
    weights = scores.softmax(0).view(len(SHRINKS), POINTS)
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    for number, axes in enumerate(figure.subplots(1, len(SHRINKS))):
        level = torch.nn.functional.avg_pool2d(image, SHRINKS[number])[0]
        height, width = level.shape[1:]
        axes.imshow(level.permute(1, 2, 0), extent=(0, 1, 1, 0), aspect=height / width)
        locations = torch.tensor(QUERY) + SPREADS[number] * torch.randn(POINTS, 2)
        for x, y in locations.tolist():
            axes.plot([QUERY[0], x], [QUERY[1], y], color="white", linewidth=0.8, zorder=1)
        axes.scatter(*locations.T, s=900 * weights[number], color="cyan", edgecolors="black")
        axes.scatter(*QUERY, s=130, color="black", marker="+")
        axes.set_title(f"Level {number + 1}: {height} by {width} pixels")
        axes.set_axis_off()
    figure.savefig(path, dpi=100)
