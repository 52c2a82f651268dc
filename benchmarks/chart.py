"""Draws the chart of speeds: python benchmarks/chart.py FIGURES.json PICTURE.png.

The figures are those that whole_models.py writes with --json. The manual's picture is
docs/pictures/model-speed.png.
"""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def draw(report: dict[str, Any], path: Path) -> None:
    rows, setting = sorted(report["rows"], key=lambda row: row["gain"]), report["environment"]
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([row["model"] for row in rows], [row["gain"] for row in rows], color="#0072b2")
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(
        "Times faster with fast=True than unpatched\n"
        f"{setting['hardware']}, {setting['threads']} threads, {setting['dtype']}"
    )
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
