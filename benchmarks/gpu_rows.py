"""Measures one row of gpu.py."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch
from torch import Tensor

import deform_compat
from benchmarks.gpu import Change, Row
from deform_compat.cli.benchmarking import report, timing
from deform_compat.cli.benchmarking.baselines import Contender
from deform_compat.cli.benchmarking.contenders import contenders, task_of
from deform_compat.cli.benchmarking.layers import MODELS
from deform_compat.cli.benchmarking.timing import Task, time_tasks
from deform_compat.cuda import tiling
from deform_compat.dispatch.routing import reasons
from deform_compat.operators.aggregate import AGGREGATE
from deform_compat.operators.aggregate.call import AggregateCall
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.attention.call import AttentionCall
from deform_compat.operators.base import Call
from deform_compat.operators.conv import CONV
from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.plans import plans

OPERATORS = {"conv": CONV, "aggregate": AGGREGATE, "attention": ATTENTION}
BATCHES = {"conv": 8, "aggregate": 64}  # Attention keeps each layer's own.
TINY = {
    "conv": {"size": 2, "in_channels": 4, "out_channels": 4, "kernel": 1, "padding": 0},
    "aggregate": {"size": 2, "channels": 4, "groups": 1, "kernel": 1, "padding": 0},
    "attention": {"queries": 2, "levels": [(2, 2)], "points": 1, "heads": 1, "depth": 4},
}
# The contenders of `deform-compat bench` that are timed here, and what this report calls them.
RIVALS = {"conv2d": "conv2d", "grid_sample": "grid_sample", "stock": "torchvision"}


def like_torchvision(deform_conv2d: Callable[..., Tensor], call: ConvCall) -> Contender:
    """For a function with torchvision's signature."""
    window = call.window

    def function(
        input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None
    ) -> Tensor:
        return deform_conv2d(
            input, offset, weight, bias, window.stride, window.padding, window.dilation, mask
        )

    return Contender(function, call.tensors)


def deformops_conv(call: ConvCall) -> Contender:
    from deformops.integrations.torchvision import deform_conv2d

    return like_torchvision(deform_conv2d, call)


def deformops_aggregate(call: AggregateCall) -> Contender:
    """Its offsets and masks are packed into one tensor beforehand."""
    from deformops.registry import attn

    pairs = call.offset.unflatten(3, (-1, 2))
    packed = torch.cat([pairs, call.mask[..., None]], dim=4).flatten(3)
    group_channels = call.input.shape[3] // call.groups
    options = (*call.window, call.groups, group_channels, call.offset_scale)
    return Contender(lambda value, packed: attn(value, packed, *options), (call.input, packed))


def deformops_attention(call: AttentionCall) -> Contender:
    from deformops.registry import msda

    areas = call.spatial_shapes.prod(dim=1)
    starts = areas.cumsum(0) - areas
    locations = call.locations.unflatten(3, (len(call.points), call.points[0]))
    return Contender(msda, (call.value, call.spatial_shapes, starts, locations, call.weights))


DEFORMOPS = {
    "conv": deformops_conv,
    "aggregate": deformops_aggregate,
    "attention": deformops_attention,
}


def ours(call: Call) -> Contender:
    """It goes through the public function, so that the host's time counts."""
    if isinstance(call, ConvCall):
        return like_torchvision(deform_compat.deform_conv2d, call)
    if isinstance(call, AttentionCall):
        function = functools.partial(deform_compat.deform_attention, points=call.points)
    else:
        options = call.operator.options_of(call)._asdict()
        function = functools.partial(deform_compat.deform_aggregate, **options)
    return Contender(function, call.tensors)


def rivals_of(call: Call, backward: bool, left_out: dict[str, str]) -> dict[str, Task]:
    """The rivals that can run the call. Each of the others gets its error in ``left_out``."""
    available = contenders(call, backward)
    names = [name for name in available if name in RIVALS]
    if find_spec("deformops"):
        names.append("deformops")
    tasks = {}
    for name in names:
        try:
            if name == "deformops":
                contender = DEFORMOPS[call.operator.short_name](call)
            else:
                contender = available[name]
            task = task_of(contender, backward)
            task()
            tasks[RIVALS.get(name, name)] = task
        except Exception as error:
            left_out[name] = f"{type(error).__name__}: {error}"[:300]
    return tasks


def measured_choice(call: Call, backward: bool) -> str:
    """The back end that ``fast=True`` gives the call to."""
    with deform_compat.patched(fast=True):
        before = deform_compat.stats()
        task_of(ours(call), backward)()
        (name,) = (name for name, n in deform_compat.stats().items() if n > before.get(name, 0))
    return name


@contextmanager
def changed_limit(change: Change | None) -> Iterator[None]:
    # An earlier row may have made these under other limits.
    tiling.conv_tiling.cache_clear()
    tiling.gather_tiling.cache_clear()
    plans.clear()
    if change is None:
        yield
        return
    table = tiling.LIMITS[change.kernel]
    before = dict(table)
    for arithmetic, limits in before.items():
        value = max(int(getattr(limits, change.field) * change.factor), 1)
        table[arithmetic] = limits._replace(**{change.field: value})
    try:
        yield
    finally:
        table.update(before)


def call_of(row: Row, device: torch.device, tiny: bool, own_batch: bool) -> Call:
    if tiny:
        options = TINY[row.operator]
    else:
        options = dict(MODELS[row.operator][row.layer])
        if not own_batch:
            options["batch"] = BATCHES.get(row.operator, options["batch"])
    dtype = getattr(torch, row.dtype)
    return OPERATORS[row.operator].sample(**options, dtype=dtype, device=device)


def measure(row: Row, device_name: str, tiny: bool, own_batch: bool) -> dict[str, object]:
    """The fields of the row's line of JSON. A row of a sweep times no rivals."""
    # A GPU's calls are short, and leave no threads spinning.
    timing._SECONDS_PER_TURN = 0.02
    timing._PAUSE = 0
    if tiny:
        timing._ROUNDS = 1
        timing._SECONDS_PER_TURN = 0.001
    device = torch.device(device_name)
    call = call_of(row, device, tiny, own_batch)
    milliseconds = {}
    chosen = {}
    scratch_bytes = {}
    left_out: dict[str, str] = {}
    for direction, backward in ((report.FORWARD, False), (report.TRAINING, True)):
        if declined := reasons("triton", call._replace(training=backward)):
            raise RuntimeError(f"triton declined: {'; '.join(declined)}")
        rivals = rivals_of(call, backward, left_out) if row.change is None else {}
        with deform_compat.patched(backend="triton"), changed_limit(row.change):
            timings = time_tasks({"triton": task_of(ours(call), backward)}, device)
        timings.update(time_tasks(rivals, device))
        if row.change is None and not tiny:
            chosen[direction] = measured_choice(call, backward)
        milliseconds[direction] = {name: found.milliseconds for name, found in timings.items()}
        scratch_bytes[direction] = {name: found.scratch_bytes for name, found in timings.items()}
    environment = report.environment(device, call.input.dtype)
    return {
        "milliseconds": milliseconds,
        "scratch_bytes": scratch_bytes,
        "chosen": chosen,
        "left_out": left_out,
        "hardware": f"{environment['hardware']}, torch {environment['torch']}",
    }
