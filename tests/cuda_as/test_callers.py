"""The project hears that CUDA is available. torch and installed libraries hear the truth."""

import sys

import pytest
import torch

import deform_compat
from tests.cuda_as.helpers import assert_on, module_at, without_a_gpu
from tests.support.calls import ran_on

pytestmark = without_a_gpu

ASKS = """
    def ask():
        return torch.cuda.is_available(), torch.cuda.device_count()

    def choose(x):
        return x + 1 if torch.cuda.is_available() else x - 1

    def move(x):
        torch.cuda.set_device(0)
        return x.cuda()

    def is_on_cuda(x):
        return isinstance(x, torch.cuda.FloatTensor)

    def seed():
        torch.cuda.manual_seed_all(0)
"""
YES, NO = (True, 1), (False, 0)


@pytest.mark.parametrize(
    ("path", "name", "answer"),
    [
        ("project/models/net.py", "models.net", YES),
        ("project/train.py", "__main__", YES),
        ("project/setup.py", "__main__", NO),
        ("lib/site-packages/mmengine/device.py", "mmengine.device", NO),
        ("lib/dist-packages/transformers/utils.py", "transformers.utils", NO),
        ("lib/site-packages/mmdet/.mim/tools/train.py", "__main__", YES),
        ("lib/site-packages/basicsr/archs/basicvsrpp_arch.py", "basicsr.archs.basicvsrpp", YES),
        ("lib/site-packages/mmcv/runner/dist_utils.py", "mmcv.runner.dist_utils", YES),
        ("lib/site-packages/mmcv/runner/hooks.py", "mmcv.runner.hooks", NO),
        ("pytorch/torch/optim/adam.py", "torch.optim.adam", NO),
    ],
)
def test_the_answer_depends_on_who_asks(target, tmp_path, path, name, answer):
    assert module_at(tmp_path / path, ASKS, name).ask() == answer


def test_torchrun_is_told_the_truth_although_it_is_the_main_module(target, tmp_path):
    launcher = module_at(tmp_path / "run.py", ASKS, "torch.distributed.run")
    launcher.__name__ = "__main__"
    assert launcher.ask() == NO


def test_each_rank_of_the_machine_counts_as_a_device(target, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert torch.cuda.device_count() == 2


@pytest.fixture
def library(tmp_path, monkeypatch):
    module = module_at(tmp_path / "site-packages" / "library.py", ASKS)
    monkeypatch.setitem(sys.modules, "library", module)
    return module


def test_a_library_that_is_told_to_use_cuda_gets_the_target(target, library):
    moved = library.move(torch.ones(1))
    assert_on(target, moved, [1])
    assert not library.is_on_cuda(moved)


def test_a_library_that_seeds_cuda_does_not_restart_the_cpus_numbers(target, library):
    state = torch.get_rng_state()
    library.seed()
    assert torch.equal(torch.get_rng_state(), state)


def align(image):
    """As BasicVSR++ does, it leaves its deformable layer out without CUDA."""
    if not torch.cuda.is_available():
        return image
    offset = torch.zeros(1, 2, 2, 2, device="cuda")
    return deform_compat.deform_conv2d(image.cuda(), offset, torch.full((1, 1, 1, 1), 3.0).cuda())


def test_a_layer_that_is_built_only_with_cuda_is_there(target):
    deform_compat.patch(cuda_as=target, backend="portable")
    with ran_on("portable"):
        assert_on(target, align(torch.ones(1, 1, 2, 2)).flatten(), [3] * 4)


@pytest.mark.usefixtures("_fresh_dynamo")
def test_compiled_code_gets_the_answer_that_it_gets_eagerly(target, library):
    def both(x):
        mine = x * 10 if torch.cuda.is_available() else x
        return library.choose(mine)

    compiled = torch.compile(both, backend="eager", fullgraph=torch.__version__ >= "2.3")
    x = torch.ones(1)
    assert compiled(x).item() == both(x).item() == 9
    deform_compat.unpatch()
    assert compiled(x).item() == both(x).item() == 0
