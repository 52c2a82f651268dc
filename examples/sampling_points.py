"""Draws the places that a deformable convolution reads. Use ``draw`` on a layer of your own.

As a script, it trains one layer and draws that: python sampling_points.py PICTURE.png
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn
from torchvision.ops import DeformConv2d

import deform_compat

COLOURS = ("cyan", "lime", "magenta", "white", "dodgerblue")


def output_of(layer: nn.Module, run: Callable[[], object]) -> Tensor:
    """What the layer gives at its first call, while ``run`` runs the model."""
    outputs = []
    with layer.register_forward_hook(lambda _layer, _inputs, output: outputs.append(output)):
        run()
    if not outputs:
        raise ValueError("the model did not call that layer")
    return outputs[0].detach().float().cpu()


def points_of(conv: nn.Module, offset: Tensor, pixel: tuple[int, int]) -> Tensor:
    """The (y, x) that each tap reads for one output pixel, in the first image and offset group."""
    stride, padding, dilation, kernel = (
        torch.tensor(getattr(conv, name)).expand(2)
        for name in ("stride", "padding", "dilation", "kernel_size")
    )
    taps = torch.cartesian_prod(torch.arange(kernel[0]), torch.arange(kernel[1]))
    # Any later channels are other groups' offsets, or the mask.
    moves = offset[0, : 2 * len(taps), pixel[0], pixel[1]].reshape(-1, 2)
    return torch.tensor(pixel) * stride - padding + taps * dilation + moves


def draw(
    axes: Axes, image: Tensor, offset: Tensor, conv: nn.Module, pixels: Sequence[tuple[int, int]]
) -> None:
    """Shows the batch's first image, with the sampling points of each (row, column) in ``pixels``.

    The layer is taken to pad its input, so that its output covers the whole image.
    """
    # The image is stretched over the layer's input, which may be a smaller feature map.
    height, width = (torch.tensor(offset.shape[2:]) * torch.tensor(conv.stride)).tolist()
    picture = image[0].detach().float().cpu().permute(1, 2, 0)
    axes.imshow(picture.numpy(), extent=(-0.5, width - 0.5, height - 0.5, -0.5))
    axes.set_axis_off()
    for number, pixel in enumerate(pixels):
        colour = COLOURS[number % len(COLOURS)]
        y, x = points_of(conv, offset, pixel).T.numpy()
        axes.scatter(x, y, s=26, color=colour, edgecolors="black", linewidths=0.6)
        y, x = points_of(conv, torch.zeros_like(offset), pixel).mean(0).numpy()
        axes.scatter(x, y, s=110, color=colour, marker="+", linewidths=1.2)


# The rest is the demonstration.


def photograph() -> Tensor:
    """A part of scikit-learn's flower.jpg, which is by vultilion on Flickr, under CC BY 2.0."""
    from sklearn.datasets import load_sample_image

    pixels = torch.tensor(load_sample_image("flower.jpg")).permute(2, 0, 1)[None] / 255
    return nn.functional.avg_pool2d(pixels[:, :, 60:252, 140:396], 2)


class Denoiser(nn.Module):
    """It averages nine samples, so all that it can learn is where to take them."""

    def __init__(self) -> None:
        super().__init__()
        self.offset = nn.Sequential(
            nn.Conv2d(3, 16, 5, padding=2),
            nn.ReLU(),
            nn.Conv2d(16, 16, 3, padding=3, dilation=3),
            nn.ReLU(),
            nn.Conv2d(16, 2 * 9, 1),
        )
        self.conv = DeformConv2d(3, 3, 3, padding=7, dilation=7, groups=3, bias=False)
        nn.init.constant_(self.conv.weight.requires_grad_(False), 1 / 9)

    def forward(self, image: Tensor) -> Tensor:
        return self.conv(image, self.offset(image))


def train(model: Denoiser, image: Tensor) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(200):
        noisy = image + 0.1 * torch.randn_like(image)
        offset = model.offset(noisy)
        error = nn.functional.mse_loss(model.conv(noisy, offset), image)
        penalty = 3e-4 * offset.square().mean()  # So a tap moves only where that helps.
        optimizer.zero_grad()
        (error + penalty).backward()
        optimizer.step()


def main(path: str) -> None:
    deform_compat.patch(fast=True)
    torch.manual_seed(0)
    image, model = photograph(), Denoiser()
    train(model, image)
    offset = output_of(model.offset, run=lambda: model(image))

    figure = Figure(figsize=(9, 3.7), layout="constrained")
    before, after = figure.subplots(1, 2)
    pixels = [(14, 14), (22, 58), (60, 27), (72, 70), (24, 104)]
    draw(before, image, torch.zeros_like(offset), model.conv, pixels)
    draw(after, image, offset, model.conv, pixels)
    before.set_title("An ordinary convolution")
    after.set_title("A deformable one, after training")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "convolution.png")
