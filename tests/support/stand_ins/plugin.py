"""Tests marked ``stand_in(name)`` or ``real_device(name)`` run in a process with that device."""

import functools

import pytest
import torch

from deform_compat.core.device import device_named
from deform_compat.dispatch import autotune
from tests.support.forgetting import forget_probes, forget_times
from tests.support.stand_ins import device
from tests.support.stand_ins.process import DeviceProcess, RemoteTest, Server
from tests.support.stand_ins.torchvision_kernels import TorchvisionKernels


def pytest_configure(config):
    config.addinivalue_line("markers", "stand_in(name): needs a stand-in device of this name")
    config.addinivalue_line("markers", "real_device(name): needs this device's plug-in loaded")


def pytest_collection_modifyitems(config, items):
    if any(isinstance(plugin, Server) for plugin in config.pluginmanager.get_plugins()):
        return

    @functools.cache
    def process_with(name, folder, install=device.install):
        process = DeviceProcess(name, config.rootpath, folder, install)
        config.add_cleanup(process.stop)
        return process

    for index, item in enumerate(items):
        if marker := item.get_closest_marker("stand_in"):
            if reason := device.why_unavailable():
                item.add_marker(pytest.mark.skip(reason=reason))
            else:
                process = process_with(*marker.args, item.path.parent)
                items[index] = RemoteTest.from_parent(item.parent, name=item.name, process=process)
        elif marker := item.get_closest_marker("real_device"):
            process = process_with(*marker.args, item.path.parent, load_real_device)
            items[index] = RemoteTest.from_parent(item.parent, name=item.name, process=process)


def load_real_device(name):
    device_named(name).load()
    torch.zeros(1).to(name)  # XLA needs a tensor before any backward


@pytest.fixture(autouse=True)
def _autotuning_on_the_devices_clock(request, monkeypatch):
    if request.node.get_closest_marker("stand_in"):
        monkeypatch.setattr(autotune, "perf_counter", device.clock.seconds)
        forget_times()


@pytest.fixture
def _fresh_probes():
    forget_probes()
    yield
    forget_probes()


@pytest.fixture
def torchvision_kernels(monkeypatch):
    """Gives the device torchvision's kernels, as they are on the device that is named."""
    device.events.clear()
    library = torch.library.Library("torchvision", "IMPL")

    def give(like, *operators):
        monkeypatch.setattr(device_named("gadget"), "torchvision", device_named(like).torchvision)
        return TorchvisionKernels(like).register(library, operators)

    yield give
    library._destroy()
