"""Measures one row of gpu.py."""

import functools
from contextlib import contextmanager
from importlib.util import find_spec

import torch

import deform_compat
from deform_compat.cli.benchmarking import report, timing
from deform_compat.cli.benchmarking.baselines import Contender
from deform_compat.cli.benchmarking.contenders import contenders, task_of
from deform_compat.cli.benchmarking.layers import MODELS
from deform_compat.cli.benchmarking.timing import time_tasks
from deform_compat.cuda import tiling
from deform_compat.dispatch.functions import FUNCTIONS
from deform_compat.dispatch.routing import reasons
from deform_compat.operators.base import plans

TINY = {
    "conv": {"size": 2, "in_channels": 4, "out_channels": 4, "kernel": 1, "padding": 0},
    "aggregate": {"size": 2, "channels": 4, "groups": 1, "kernel": 1, "padding": 0},
    "attention": {"queries": 2, "levels": [(2, 2)], "points": 1, "heads": 1, "depth": 4},
}


def deformops_conv(call):
    from deformops.integrations.torchvision import deform_conv2d

    def function(input, offset, weight, bias, mask):
        return deform_conv2d(input, offset, weight, bias, *call.window[1:], mask)

    return Contender(function, call.tensors)


def deformops_aggregate(call):
    """With its offsets and masks packed beforehand."""
    from deformops.registry import attn

    packed = torch.cat([call.offset.unflatten(3, (-1, 2)), call.mask[..., None]], 4).flatten(3)
    options = (*call.window, call.groups, call.input.shape[3] // call.groups, call.offset_scale)
    return Contender(lambda value, packed: attn(value, packed, *options), (call.input, packed))


def deformops_attention(call):
    from deformops.registry import msda

    pixels = call.spatial_shapes.prod(dim=1)
    locations = call.locations.unflatten(3, (len(call.points), call.points[0]))
    tensors = call.value, call.spatial_shapes, pixels.cumsum(0) - pixels, locations, call.weights
    return Contender(msda, tensors)


def ours(call):
    """Through the public function, so that the host's time counts."""
    function = getattr(deform_compat, call.operator.name)
    if call.operator.short_name == "conv":
        return Contender(lambda *t: function(*t[:4], *call.window[1:], t[4]), call.tensors)
    options = dict(zip(call.operator.options, call.operator.options_of(call)))
    options.pop("skips_nan", None)
    return Contender(functools.partial(function, **options), call.tensors)


@contextmanager
def changed_limit(kernel=None, field=None, factor=1):
    before = dict(tiling.LIMITS.get(kernel, {}))
    for arithmetic, limits in before.items():
        value = max(int(getattr(limits, field) * float(factor)), 1)
        tiling.LIMITS[kernel][arithmetic] = limits._replace(**{field: value})
    for forget in (tiling.conv_tiling.cache_clear, tiling.gather_tiling.cache_clear, plans.clear):
        forget()
    try:
        yield
    finally:
        tiling.LIMITS.get(kernel, {}).update(before)


def measure(row, device, batches, tiny):
    if tiny:
        timing._ROUNDS, timing._SECONDS_PER_TURN = 1, 0.001
    name, layer, dtype, *change = row.split("/")
    operator = next(one for one in FUNCTIONS.values() if one.short_name == name)
    options = MODELS[name][layer]
    options = TINY[name] if tiny else {**options, "batch": batches.get(name, options["batch"])}
    device, dtype = torch.device(device), getattr(torch, dtype)
    call = operator.sample(**options, dtype=dtype, device=device)
    found = {"milliseconds": {}, "scratch_bytes": {}, "left_out": {}}
    for direction, backward in ((report.FORWARD, False), (report.TRAINING, True)):
        if why := reasons("triton", call._replace(training=backward)):
            raise RuntimeError(f"triton declined: {'; '.join(why)}")
        rivals = {} if change else rivals_of(call, backward, found["left_out"])
        with deform_compat.patched(backend="triton"), changed_limit(*change):
            mine = time_tasks({"triton": task_of(ours(call), backward)}, device)
        timings = mine | time_tasks(rivals, device)
        for field in ("milliseconds", "scratch_bytes"):
            found[field][direction] = {k: getattr(t, field) for k, t in timings.items()}
    setting = report.environment(device, dtype)
    return {**found, "hardware": f"{setting['hardware']}, torch {setting['torch']}"}


def rivals_of(call, backward, left_out):
    """Those that can run the call."""
    makers = {
        name: lambda _, one=one: one
        for name, one in contenders(call, backward).items()
        if name in ("conv2d", "grid_sample", "stock")
    }
    if find_spec("deformops"):
        makers["deformops"] = globals()[f"deformops_{call.operator.short_name}"]
    tasks = {}
    for name, make in makers.items():
        try:
            task = task_of(make(call), backward)
            task()
            tasks["torchvision" if name == "stock" else name] = task
        except Exception as error:
            left_out[name] = f"{type(error).__name__}: {error}"[:300]
    return tasks
