"""InternImage and mmcv wrap their extension in an autograd function with its own ``symbolic``."""

import importlib
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import deform_compat
from deform_compat.export import force_decomposition
from tests.export import models
from tests.export.models import assert_same_function, build
from tests.export.onnx_files import count, default, legacy, runner


class DCNv3Function(torch.autograd.Function):
    """A stand-in for InternImage's class of this name."""

    @staticmethod
    def forward(ctx, input, offset, mask):
        import DCNv3

        return DCNv3.dcnv3_forward(input, offset, mask, 3, 3, 1, 1, 1, 1, 1, 1, 2, 2, 1.0, 256)

    @staticmethod
    def symbolic(g, input, offset, mask):
        return g.op("mmdeploy::TRTDCNv3", input, offset, mask)


class Block(nn.Module):
    channels = 4

    def __init__(self):
        super().__init__()
        self.offset, self.mask = nn.Linear(4, 36), nn.Linear(4, 18)

    def forward(self, x):
        x = x.permute(0, 2, 3, 1)
        return DCNv3Function.apply(x, self.offset(x), self.mask(x))


@pytest.fixture(autouse=True)
def _supplied():
    deform_compat.patch(extensions=True)
    import DCNv3  # noqa: F401


def test_the_default_exporter_steps_into_the_function():
    model = build(Block)
    assert_same_function(runner(default(model, 20, dynamic=False)), model, [models.TRACED])


def test_the_legacy_exporter_keeps_mmdeploys_node_unless_forced():
    model = build(Block)
    with force_decomposition():
        assert_same_function(runner(legacy(model, 17)), model)
    assert count(legacy(model, 17), "TRTDCNv3") == 1


def test_a_compiled_extension_keeps_its_symbolic(monkeypatch):
    monkeypatch.setattr(sys.modules["DCNv3"], "__file__", "/site-packages/DCNv3.so")
    with force_decomposition():
        assert count(legacy(build(Block), 17), "TRTDCNv3") == 1


@pytest.mark.parametrize("name", ["DeformConv2dPack", "ModulatedDeformConv2dPack"])
def test_mmcvs_own_layers(name):
    layer = getattr(pytest.importorskip("mmcv.ops", reason="mmcv-lite is not installed"), name)
    model = build(layer, 4, 6, 3, padding=1, deform_groups=2)
    model.conv_offset.reset_parameters()
    model.channels = 4
    assert_same_function(runner(default(model, 20, dynamic=False)), model, [models.TRACED])
    with force_decomposition():
        assert_same_function(runner(legacy(model, 17)), model)


def test_forcing_hides_a_symbolic_from_its_own_thread_alone():
    deform_compat.patch(extensions=True)
    importlib.import_module("DCNv3")
    real = staticmethod(print)
    function = type("DCNv3Function", (torch.autograd.Function,), {"symbolic": real})
    with force_decomposition(), ThreadPoolExecutor(1) as other:
        assert not hasattr(function, "symbolic")
        assert other.submit(lambda: function.symbolic).result() is print
    deform_compat.unpatch()
    assert vars(function)["symbolic"] is real
