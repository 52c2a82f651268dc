"""A checkpoint that was saved on a GPU loads."""

import argparse
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import deform_compat
from tests.cuda_as.helpers import assert_on, without_a_gpu
from tests.extensions.helpers import needs_jit


def save_as_on_a_gpu(value, path, **options):
    """The file differs from a CPU's only in the place that it names for each storage."""
    with mock.patch("torch.serialization.location_tag", return_value="cuda:3"):
        torch.save(value, path, **options)
    return path


@pytest.fixture
def checkpoint(tmp_path):
    return save_as_on_a_gpu({"weight": torch.tensor([[1.0, 2.0]])}, tmp_path / "cuda.pt")


PLACES = {
    "none": None,
    "string": "cuda:0",
    "device": torch.device("cuda"),
    "table": {"cuda:3": "cuda:0"},
    "function": lambda storage, _: storage.cuda(0),
}


@pytest.mark.parametrize("place", PLACES)
def test_it_loads(target, checkpoint, place):
    state = torch.load(checkpoint, map_location=PLACES[place], weights_only=True)
    has_storages = target != "lazy"
    assert_on(target if has_storages else "cpu", state["weight"], [[1, 2]])
    layer = nn.Linear(2, 1, bias=False).cuda()
    layer.load_state_dict(state)
    assert_on(target, layer(torch.ones(1, 2).cuda()), [[3]])


def test_a_map_to_the_cpu_is_obeyed(target, checkpoint):
    state = torch.load(checkpoint, map_location="cpu", weights_only=True)
    assert_on("cpu", state["weight"], [[1, 2]])


@pytest.mark.usefixtures("_on_the_cpu")
def test_the_format_of_old_projects_loads_and_views_stay_views(tmp_path):
    whole = torch.arange(4.0)
    path = save_as_on_a_gpu(
        [whole, whole[2:]], tmp_path / "a", _use_new_zipfile_serialization=False
    )
    whole, part = torch.load(path, weights_only=False)
    part.zero_()
    assert whole.tolist() == [0, 1, 0, 0]


@needs_jit
@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("_on_the_cpu")
def test_a_script_module_loads(tmp_path):
    path = str(tmp_path / "model.pt")
    torch.jit.script(nn.LayerNorm(2)).save(path)
    assert_on("cpu", torch.jit.load(path, map_location="cuda:0").weight, [1, 1])


@without_a_gpu
def test_without_the_setting_it_does_not(checkpoint):
    deform_compat.patch()
    with pytest.raises(RuntimeError, match="deserialize object on a CUDA device"):
        torch.load(checkpoint, weights_only=False)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="weights_only is not yet the default")
@pytest.mark.usefixtures("_on_the_cpu")
def test_weights_only_stays_on_until_the_user_says_otherwise(tmp_path, monkeypatch):
    options = argparse.Namespace(rate=0.1)
    path = save_as_on_a_gpu({"args": options, "weight": torch.ones(1)}, tmp_path / "a.pth")
    with pytest.raises(pickle.UnpicklingError, match="Weights only load failed"):
        torch.load(path)
    # These are the two remedies in docs/reference/troubleshooting.md.
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert torch.load(path)["args"] == options
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.warns(UserWarning, match="TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"):
        assert torch.load(path)["args"] == options
