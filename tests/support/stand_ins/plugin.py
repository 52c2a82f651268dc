"""The markers ``stand_in(name)`` and ``real_device(name)``, and the stand-in device's fixtures.

Both markers are short for an ``other_process`` that has the device, since none can be unloaded.
"""

import pytest
import torch

from deform_compat.core.device import device_named
from deform_compat.dispatch import autotune
from tests.support.forgetting import forget_probes, forget_times
from tests.support.processes.server import is_other_process
from tests.support.stand_ins import device
from tests.support.stand_ins.torchvision_kernels import TorchvisionKernels

pytest_plugins = ["tests.support.processes.plugin"]


def pytest_configure(config):
    config.addinivalue_line("markers", "stand_in(name): needs a stand-in device of this name")
    config.addinivalue_line("markers", "real_device(name): needs this device's plug-in loaded")


def pytest_itemcollected(item):
    if is_other_process(item.config):
        return
    if marker := item.get_closest_marker("stand_in"):
        if reason := device.why_unavailable():
            item.add_marker(pytest.mark.skip(reason=reason))
        else:
            item.add_marker(
                pytest.mark.other_process(prepare=install_stand_in, arguments=marker.args)
            )
    elif marker := item.get_closest_marker("real_device"):
        item.add_marker(pytest.mark.other_process(prepare=load_real_device, arguments=marker.args))


def install_stand_in(name):
    torch.set_num_threads(1)  # the tensors are tiny
    device.install(name)


def load_real_device(name):
    torch.set_num_threads(1)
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
