"""Times attention on the CPU beside the grid_sample form, compiled or not, and a C++ peer.

The peer: pip install --no-build-isolation torch-ms-deform-attn. Scratch memory needs Linux.
"""

import statistics

import torch
from memory import MIB, peak_rise
from torch import Tensor
from torch_ms_deform_attn import ms_deform_attn

import deform_compat
from deform_compat.checking.comparison import relative_error
from deform_compat.cli.benchmarking.baselines import Contender, grid_sample_attention
from deform_compat.cli.benchmarking.contenders import task_of
from deform_compat.cli.benchmarking.layers import MODELS
from deform_compat.cli.benchmarking.timing import time_tasks
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.attention.call import AttentionCall


def peer(call: AttentionCall) -> Contender:
    """It takes one count of points, so levels that differ are given as several levels of three."""
    points = call.points[0] if len(set(call.points)) == 1 else 3
    repeats, pixels = torch.tensor(call.points) // points, call.spatial_shapes.prod(1)
    shapes = call.spatial_shapes.repeat_interleave(repeats, dim=0)
    starts = (pixels.cumsum(0) - pixels).repeat_interleave(repeats)

    def function(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        return ms_deform_attn(value, shapes, starts, locations, weights)

    by_level = [t.unflatten(3, (-1, points)) for t in (call.locations, call.weights)]
    return Contender(function, (call.value, *by_level))


def contenders(call: AttentionCall) -> dict[str, Contender]:
    """Ours is checked against the last two first, so that no wrong result is timed."""

    def ours(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        shapes, points = call.spatial_shapes, call.points
        return deform_compat.deform_attention(value, shapes, locations, weights, points=points)

    torch.compiler.reset()
    usual = grid_sample_attention(call)
    found = {
        "cpu": Contender(ours, usual.tensors),
        "grid_sample": usual,
        "compiled": Contender(torch.compile(usual.function, dynamic=False), usual.tensors),
        "peer": peer(call),
    }
    expected = ours(*usual.tensors)
    for name in ("compiled", "peer"):
        function, tensors = found[name]
        if (error := relative_error(function(*tensors), expected)) > 1e-3:
            raise RuntimeError(f"{name} is off by {error:.2g}")
    return found


def scratch_mib(ours: Contender) -> float:
    """Of a forward and backward, beyond the output and gradients."""
    train = task_of(ours, backward=True)
    train()  # makes the output's gradient
    rise, (output, gradients) = peak_rise(train)
    return max(rise - sum(t.nbytes for t in (output, *gradients)) / MIB, 0)


def main() -> None:
    print("Our milliseconds, and how many times faster that is than each of the others")
    gains: dict[tuple[str, str], list[float]] = {}
    for layer, options in MODELS["attention"].items():
        found = contenders(ATTENTION.sample(**options))
        for direction, backward in (("forward", False), ("training", True)):
            tasks = {name: task_of(one, backward) for name, one in found.items()}
            if backward:
                tasks["compiled"]()  # compiles the backward
            times = {n: t.milliseconds for n, t in time_tasks(tasks, torch.device("cpu")).items()}
            ours = times.pop("cpu")
            for name, milliseconds in times.items():
                gains.setdefault((direction, name), []).append(milliseconds / ours)
            cells = [f"{name} {milliseconds / ours:5.1f}" for name, milliseconds in times.items()]
            cells += [f"scratch {scratch_mib(found['cpu']):.0f} MiB"] * backward
            print(f"{layer:26} {direction:8} {ours:8.2f}", *cells, sep="  ", flush=True)
    for (direction, name), ratios in gains.items():
        print(f"geometric mean, {direction}: {name} {statistics.geometric_mean(ratios):.1f}")


if __name__ == "__main__":
    main()
