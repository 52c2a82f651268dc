"""Draws the README's chart from a benchmark report."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

SERIES = {
    "stock": ("torchvision", "#8c8c8c", "s"),
    "onnxruntime": ("ONNX Runtime", "#e69f00", "^"),
    "openvino": ("OpenVINO", "#cc79a7", "v"),
    "cpu": ("deform_compat, fast=True", "#0072b2", "o"),
}


def draw(report: dict[str, Any], path: Path) -> None:
    ratios = {
        (r["layer"], r["contender"]): r["ratio"] for r in report["rows"] if r["pass"] == "forward"
    }
    layers = [layer["name"] for layer in report["layers"]]
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    axes = figure.subplots()
    for name, (label, color, marker) in SERIES.items():
        values = [ratios[layer, name] for layer in layers]
        values.append(report["geometric_means"]["forward"][name])
        axes.plot(values, [*layers, "geometric mean"], marker, color=color, label=label)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.axhline(len(layers) - 0.5, color="black", linewidth=0.4)
    axes.set_xscale("log")
    ticks = [1, 2, 5, 10, 20, 50, 100, 200]
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.invert_yaxis()
    axes.grid(alpha=0.25)
    setting = report["environment"]
    axes.set_xlabel(
        f"Forward time as a multiple of conv2d's (lower is better)\n"
        f"{setting['hardware']}, {setting['threads']} threads, {setting['dtype']}"
    )
    figure.legend(loc="outside upper center", ncols=len(SERIES), frameon=False)
    figure.savefig(path, dpi=110)
