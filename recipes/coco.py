"""Writes a tiny data set in COCO's layout, for a project's own training script."""

from __future__ import annotations

import json
from pathlib import Path

from PIL import Image, ImageDraw

_SIZE = 96


def write_coco(folder: Path, categories: list[dict[str, object]], count: int = 4) -> None:
    """Both splits hold the same few images, each with one square of the first category."""
    (folder / "annotations").mkdir(parents=True)
    for split in ("train2017", "val2017"):
        (folder / split).mkdir()
        images = []
        annotations = []
        for number in range(1, count + 1):
            near = 6 * number
            side = 50
            far = near + side
            outline = [near, near, far, near, far, far, near, far]
            picture = Image.new("RGB", (_SIZE, _SIZE))
            ImageDraw.Draw(picture).polygon(outline, fill="orange")
            name = f"{number}.png"
            picture.save(folder / split / name)
            images.append({"id": number, "file_name": name, "width": _SIZE, "height": _SIZE})
            annotations.append(
                {
                    "id": number,
                    "image_id": number,
                    "category_id": categories[0]["id"],
                    "bbox": [near, near, side, side],
                    "segmentation": [outline],
                    "area": side * side,
                    "iscrowd": 0,
                }
            )
        index = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
        (folder / "annotations" / f"instances_{split}.json").write_text(json.dumps(index))
