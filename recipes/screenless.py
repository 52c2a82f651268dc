"""Runs a script that shows OpenCV windows, and saves each window as TITLE.png instead.

Usage: python -m recipes.screenless SCRIPT [ARGUMENT ...]
"""

from __future__ import annotations

import runpy
import sys
from unittest import mock

import cv2

_NO_KEY = -1


def main() -> None:
    del sys.argv[0]
    with mock.patch.multiple(
        cv2,
        imshow=lambda title, picture: cv2.imwrite(f"{title}.png", picture),
        waitKey=lambda delay: _NO_KEY,
    ):
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
