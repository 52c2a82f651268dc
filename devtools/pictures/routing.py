"""Draws each device's back ends in order. The order is read from the package itself."""

from __future__ import annotations

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from deform_compat.core.device import device_named

DEVICES = {
    "cpu": "CPU",
    "cuda": "NVIDIA or\nAMD GPU",
    "npu": "Ascend\nNPU",
    "other": "Any other\ndevice",
}
GREY, BLUE, ORANGE = "#eeeeee", "#cfe6f5", "#fde3c0"
OTHER_PEOPLES = ("native", "npu", "mx_driving")
SPACING = 1.62
HALF_A_BOX = 0.52

Point = tuple[float, float]


def draw(path: Path) -> None:
    figure = Figure(figsize=(10.5, 4), layout="constrained")
    axes = figure.subplots()
    axes.set(xlim=(-2.5, 5.4 * SPACING), ylim=(len(DEVICES) + 0.1, -0.6))
    axes.set_axis_off()
    call = (-1.8, (len(DEVICES) - 1) / 2)  # It stands left of the devices, and halfway down.
    _box(axes, call, "A call whose\narguments\nare valid", GREY)
    for row, (device_type, label) in enumerate(DEVICES.items()):
        _arrow(axes, call, (0, row))
        _box(axes, (0, row), label, GREY)
        order = list(device_named(device_type).order)
        if device_type != "cpu":  # Routing adds this last resort to each accelerator's order.
            order.append("cpu_fallback")
        for place, name in enumerate(order, start=1):
            x = place * SPACING
            _arrow(axes, (x - SPACING, row), (x, row), "declines" if place > 1 else "")
            _box(axes, (x, row), name, ORANGE if name in OTHER_PEOPLES else BLUE)
    caption = (
        "The first back end that does not decline runs the call. If all decline, you get their "
        "reasons in an error.\nOrange ones are torchvision's or Huawei's kernels, and blue ones "
        "are ours."
    )
    axes.text(2 * SPACING, len(DEVICES) - 0.2, caption, ha="center", va="center")
    figure.savefig(path, dpi=100)


def _box(axes: Axes, centre: Point, text: str, colour: str) -> None:
    style = {"boxstyle": "round,pad=0.4", "facecolor": colour, "edgecolor": "grey"}
    axes.text(*centre, text, ha="center", va="center", bbox=style)


def _arrow(axes: Axes, start: Point, end: Point, label: str = "") -> None:
    """It runs between the boxes that have those centres."""
    tail = (start[0] + HALF_A_BOX, start[1])
    head = (end[0] - HALF_A_BOX, end[1])
    axes.annotate("", head, tail, arrowprops={"arrowstyle": "->"})
    axes.text((start[0] + end[0]) / 2, end[1] - 0.1, label, ha="center", fontsize=8)
