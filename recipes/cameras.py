"""A car's six cameras, for the models that look through them."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional


def projections(width: float = 1, height: float = 1) -> Tensor:
    """From the car's frame to the pixels of each camera in the ring, as (6, 4, 4)."""

    def projection(turn: int) -> Tensor:
        angle = torch.tensor(turn * torch.pi / 3)
        ahead = torch.tensor([angle.cos(), angle.sin(), 0, 0])
        right = torch.tensor([angle.sin(), -angle.cos(), 0, 0])
        down = torch.tensor([0.0, 0, -1, 0])
        column = width * (0.8 * right + ahead / 2)
        row = height * (2 * down + ahead / 2)
        return torch.stack([column, row, ahead, torch.eye(4)[3]])

    return torch.stack([projection(turn) for turn in range(6)])


def feature_maps(channels: int) -> list[Tensor]:
    """Four levels for each camera.

    Their borders are zero, since the projects' PyTorch form also counts points up to half a pixel
    outside a map, and their extension does not.
    """
    sizes = [((64 >> level) - 2, (176 >> level) - 2) for level in range(4)]
    return [functional.pad(torch.randn(1, 6, channels, *size), (1, 1, 1, 1)) for size in sizes]
