"""Writes a tiny set of videos in the layout of REDS, for a project's own training script."""

from __future__ import annotations

from pathlib import Path

from PIL import Image, ImageDraw

SIZE = 64
_SCALE = 4


def write_clip(folder: Path, clip: str, frames: int) -> Path:
    """A square drifts across the clip, at both sizes. The result is a file that lists the clip."""
    for number in range(frames):
        picture = Image.new("RGB", (SIZE, SIZE), "navy")
        left = number % (SIZE // 2)
        ImageDraw.Draw(picture).rectangle([left, 16, left + 24, 40], fill="orange")
        sizes = {"train_sharp": picture, "train_sharp_bicubic": picture.reduce(_SCALE)}
        for name, frame in sizes.items():
            (folder / name / clip).mkdir(parents=True, exist_ok=True)
            frame.save(folder / name / clip / f"{number:08}.png")
    listing = folder / f"{clip}.txt"
    listing.write_text(f"{clip} {frames} ({SIZE},{SIZE},3)\n")
    return listing
