"""Tests marked ``stand_in(name)`` run in a process that has a stand-in device of that name."""

import functools
from pathlib import Path

import pytest
import torch

from deform_compat.checking.probe import forget_probes
from deform_compat.dispatch import trials
from deform_compat.native.kernels import KERNELS
from tests.npu.stand_ins import device, mx_driving
from tests.npu.stand_ins.emulator import CHIP_NAMES, Emulator
from tests.npu.stand_ins.process import DeviceProcess, RemoteTest, Server
from tests.npu.stand_ins.stock_kernels import StockKernels


def pytest_configure(config):
    config.addinivalue_line("markers", "stand_in(name): needs a stand-in device of this name")


def pytest_collection_modifyitems(config, items):
    if any(isinstance(plugin, Server) for plugin in config.pluginmanager.get_plugins()):
        return

    @functools.cache
    def process_with(name):
        process = DeviceProcess(name, config.rootpath, Path(__file__).parent)
        config.add_cleanup(process.stop)
        return process

    for index, item in enumerate(items):
        if marker := item.get_closest_marker("stand_in"):
            if reason := device.why_unavailable():
                item.add_marker(pytest.mark.skip(reason=reason))
            else:
                process = process_with(*marker.args)
                items[index] = RemoteTest.from_parent(item.parent, name=item.name, process=process)


@pytest.fixture(autouse=True)
def _trials_on_the_devices_clock(request, monkeypatch):
    if request.node.get_closest_marker("stand_in"):
        monkeypatch.setattr(trials, "perf_counter", device.clock.seconds)
        trials.forget_trials()


@pytest.fixture
def _fresh_probes():
    forget_probes()
    yield
    forget_probes()


@pytest.fixture
def chip(request, monkeypatch):
    """The emulator behind torch_npu's operators. Nothing may fall back to the CPU."""
    monkeypatch.setattr(torch.npu.conv, "allow_hf32", True)
    device.events.clear()
    generation = getattr(request, "param", "910")
    monkeypatch.setattr(torch.npu, "get_device_name", lambda _=None: CHIP_NAMES[generation])
    with Emulator(generation).on_device() as emulator:
        yield emulator
    assert device.events["cpu fallback"] == 0


@pytest.fixture
def stock_kernels(monkeypatch):
    """Gives the device torchvision's kernels, as they are on the device that is named."""
    device.events.clear()
    library = torch.library.Library("torchvision", "IMPL")

    def give(like, *operators):
        if like in KERNELS:
            monkeypatch.setitem(KERNELS, "gadget", KERNELS[like])
        return StockKernels(like).register(library, operators)

    yield give
    library._destroy()


@pytest.fixture
def fused(chip, monkeypatch):
    """As if the program had imported mx_driving."""
    return mx_driving.pretend_imported(monkeypatch)
