"""Draws the manual's pictures: python -m devtools.pictures [FOLDER]."""

import sys
from pathlib import Path

from devtools.pictures import attention, routing
from examples import sampling_points

PICTURES = Path(__file__).resolve().parents[2] / "docs" / "pictures"

folder = Path(sys.argv[1]) if len(sys.argv) > 1 else PICTURES
sampling_points.main(str(folder / "convolution.png"))
attention.draw(folder / "attention.png")
routing.draw(folder / "routing.png")
