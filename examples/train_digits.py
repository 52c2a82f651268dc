"""Trains a small deformable network on scikit-learn's handwritten digits.

Apart from two lines and the report of the route, this is ordinary torchvision code.
With DEFORM_COMPAT=report, it ends with a table of its deformable layers and their times.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torchvision.ops import DeformConv2d

import deform_compat


class DeformableBlock(nn.Module):
    def __init__(self, channels: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.predictor = nn.Conv2d(channels, 27, 3, stride, padding=1)
        nn.init.zeros_(self.predictor.weight)  # it starts as an ordinary convolution
        self.conv = DeformConv2d(channels, outputs, 3, stride, padding=1)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, images: Tensor) -> Tensor:
        predicted = self.predictor(images)
        offset, mask = predicted[:, :18], predicted[:, 18:]
        return self.norm(self.conv(images, offset, mask.sigmoid())).relu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--fast", action="store_true", help="take the fastest back end")
    options = parser.parse_args()

    asked = {"fast": True} if options.fast else {}  # the rest comes from DEFORM_COMPAT
    deform_compat.patch(**asked)

    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32)[:, None].to(options.device)
    labels = torch.tensor(digits.target, dtype=torch.int64).to(options.device)
    train, test = torch.randperm(len(labels)).split(1400)
    model = nn.Sequential(
        DeformableBlock(1, 8, stride=1),
        DeformableBlock(8, 16, stride=2),
        nn.Flatten(),
        nn.Linear(16 * 4 * 4, 10),
    ).to(options.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)

    for epoch in range(1, options.epochs + 1):
        model.train()
        for batch in train[torch.randperm(len(train))].split(50):
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            accuracy = (model(images[test]).argmax(dim=1) == labels[test]).float().mean()
        print(f"epoch {epoch}: loss {loss.item():.3f}, test accuracy {accuracy.item():.1%}")

    print(f"route on {options.device} (calls per back end): {deform_compat.stats()}")


if __name__ == "__main__":
    main()
