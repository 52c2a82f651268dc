"""Trains on the stand-in device, and prints how often that waited. Arguments: MODE CALLS"""

import json
import sys

import torch

import deform_compat
from deform_compat.core.device import device_named
from deform_compat.dispatch import autotune
from deform_compat.native import torchvision_op
from deform_compat.operators.conv.samples import random_conv
from deform_compat.report import clocks
from tests.support.calls import as_leaves, run
from tests.support.stand_ins import device
from tests.support.stand_ins.torchvision_kernels import TorchvisionKernels

COSTS = {
    torchvision_op.FORWARD: 1000,
    torchvision_op.BACKWARD: 3000,
}  # milliseconds, beside 1 for each operator


class StandInEvent:
    """It is done once the host has waited for the device's clock to pass it."""

    made = 0

    def __init__(self, enable_timing):
        assert enable_timing
        StandInEvent.made += 1

    def record(self, stream):
        self.time = device.clock._queued

    def query(self):
        return device.clock._waited >= self.time

    def synchronize(self):
        device.events["sync"] += 1
        device.clock.wait()

    def elapsed_time(self, end):
        assert end.query()
        return end.time - self.time


def main(mode, calls):
    device.install("gadget")
    clocks.perf_counter = autotune.perf_counter = device.clock.seconds
    if mode != "no events":
        device_named("gadget").has_events = True
        torch.gadget.Event, torch.gadget.current_stream = StandInEvent, lambda _: None
    clocks._READ_FROM, clocks._MOST_PENDING = (4, 16) if mode == "backlog" else (8, 1000)
    library = torch.library.Library("torchvision", "IMPL")
    kernels = TorchvisionKernels("cuda").register(library, ())
    if mode != "trials":
        kernels.cost.update(COSTS)
    deform_compat.patch(fast=mode == "trials")
    call = as_leaves(random_conv(device="gadget"))
    grad = torch.ones(call.output_shape, device="gadget")
    run(call).backward(grad)  # probes and trials wait
    launches = len(kernels.launches)
    device.events.clear()
    for step in range(calls - 1):
        run(call).backward(grad)
        if mode == "events" and step % 10 == 0:
            device.clock.wait()  # the device catches up
    print(
        json.dumps({"waits": device.events["sync"], "events": StandInEvent.made, "first": launches})
    )


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
