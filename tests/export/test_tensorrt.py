import importlib.metadata
import importlib.util
import json

import pytest
import torch

import deform_compat
from tests.export import models
from tests.support.processes import run_python

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("torch_tensorrt") is None, reason="torch_tensorrt is not installed"
)


def _plans(order):
    if (
        importlib.metadata.version("torch_tensorrt").split(".")[:2]
        != torch.__version__.split(".")[:2]
    ):
        pytest.skip("this torch_tensorrt was made for another version of torch")
    result = run_python("-m", "tests.export.tensorrt_planner", order)
    return json.loads(result.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def imported_first():
    return _plans("import-first")


@pytest.fixture(scope="module")
def patched_first():
    return _plans("patch-first")


def assert_one_engine(plan):
    assert (plan.get("engines"), plan.get("outside")) == (1, []), plan
    assert plan["error"] < 2e-5


@pytest.mark.parametrize("moment", ["before", "after"])
def test_the_planner_refuses_while_unpatched(imported_first, moment):
    assert "not fully supported" in imported_first[moment]["refused"]


@pytest.mark.parametrize("case", ["pointwise", "dynamic"])
def test_one_engine_is_planned_if_the_import_came_first(imported_first, case):
    assert_one_engine(imported_first[case])


@pytest.mark.parametrize("case", ["early name", "supplied", "attention", "torch.compile"])
@pytest.mark.slow
def test_one_engine_is_planned_if_the_patch_came_first(patched_first, case):
    assert_one_engine(patched_first[case])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="building an engine needs a CUDA GPU")
@pytest.mark.parametrize("kind", [models.Pointwise, models.Modulated, models.Aggregating])
def test_a_real_engine_matches_eager(kind):
    pytest.importorskip("tensorrt", reason="TensorRT is not installed")
    import torch_tensorrt

    deform_compat.patch()
    model = models.build(kind)
    sizes = torch_tensorrt.Input(
        min_shape=(1, model.channels, 6, 6),
        opt_shape=models.image(model).shape,
        max_shape=(4, model.channels, 32, 32),
    )
    engine = torch_tensorrt.compile(
        models.build(kind).cuda(),
        ir="dynamo",
        inputs=[sizes],
        require_full_compilation=True,
        disable_tf32=True,
    )
    models.assert_same_function(lambda x: engine(x.cuda()).cpu(), model)
