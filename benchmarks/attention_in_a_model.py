"""Times the attention calls inside Deformable-DETR, with patch(fast=True) and without, in turns.

`bench` repeats one call, whose tensors then stay in the cache. In a model they do not.
"""

import collections
import time

import torch
from whole_models import deformable_detr

import deform_compat
from deform_compat.cli.benchmarking.report import environment

TURNS = 3
PARTS = ("encoder", "decoder")


def timed_parts(model: torch.nn.Module) -> collections.Counter[str]:
    """Gets the seconds that each part spends in attention, without the projections around it."""
    seconds: collections.Counter[str] = collections.Counter()
    for name, module in model.named_modules():
        if type(module).__name__ == "MultiScaleDeformableAttention":
            part = name.partition(".")[0]
            module.register_forward_pre_hook(
                lambda *_, part=part: seconds.subtract({part: time.perf_counter()})
            )
            module.register_forward_hook(
                lambda *_, part=part: seconds.update({part: time.perf_counter()})
            )
    return seconds


def main() -> None:
    print(environment(torch.device("cpu"), torch.float32))
    torch.manual_seed(0)
    model, forward = deformable_detr()
    for name, parameter in model.eval().named_parameters():
        if "offset" in name and parameter.dim() == 1:
            parameter.data += torch.randn_like(parameter)
    seconds = timed_parts(model)
    turns: dict[str, list[dict[str, float]]] = {"unpatched": [], "fast": []}
    for side in [*turns] * TURNS:
        deform_compat.patch(fast=True) if side == "fast" else deform_compat.unpatch()
        seconds.clear()
        with torch.no_grad():
            forward()
        turns[side].append(dict(seconds))
    assert set(deform_compat.stats()) == {"cpu"}, deform_compat.stats()
    for part in PARTS:
        theirs, ours = (min(turn[part] for turn in found) for found in turns.values())
        times = f"unpatched {theirs * 1e3:7.1f} ms, fast {ours * 1e3:6.1f} ms"
        print(f"{part}: {times}, {theirs / ours:.1f} times faster")


if __name__ == "__main__":
    main()
