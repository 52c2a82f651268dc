"""On a CPU, a move copies where a move to or from a GPU would."""

import numpy as np
import pytest
import torch
from torch import nn

pytestmark = pytest.mark.usefixtures("_on_the_cpu")
remembers_storages = pytest.mark.skipif(torch.__version__ < "2.2", reason="it forgets our marks")

MOVES = {
    "cuda": lambda array: torch.from_numpy(array).cuda(),
    "to": lambda array: torch.from_numpy(array).to("cuda"),
    "a slice": lambda array: torch.from_numpy(array)[:1].to(0),
    "as_tensor": lambda array: torch.as_tensor(array, device="cuda"),
    "FloatTensor": lambda array: torch.cuda.FloatTensor(array),
    "type": lambda array: torch.from_numpy(array).type(torch.cuda.FloatTensor),
}


@pytest.mark.parametrize("move", MOVES)
def test_a_change_on_the_gpu_leaves_the_data_set_alone(move):
    images = np.full(2, 255, dtype=np.float32)
    assert MOVES[move](images).div_(255)[0] == 1
    assert images.tolist() == [255, 255]


@remembers_storages
def test_what_is_there_already_is_not_copied_again():
    for tensor in (torch.ones(2).cuda(), torch.ones(2, device="cuda")):
        assert tensor.cuda() is tensor
        assert tensor.to(tensor.device) is tensor
        tensor[:1].to("cuda").zero_()
        assert tensor.tolist() == [0, 1]


@remembers_storages
@pytest.mark.parametrize("fetch", [lambda x: x.cpu(), lambda x: x.to("cpu")], ids=["cpu", "to"])
def test_a_snapshot_does_not_follow_the_training(fetch):
    norm = nn.BatchNorm1d(2).cuda()
    best = {name: fetch(value) for name, value in norm.state_dict().items()}
    nn.init.zeros_(norm.weight)
    norm(torch.full((3, 2), 5.0).cuda())
    assert best["weight"].tolist() == [1, 1]
    assert best["running_mean"].tolist() == [0, 0]
    assert fetch(best["weight"]) is best["weight"]


def test_a_parameter_stays_the_one_that_is_trained():
    layer = nn.Linear(2, 2)
    weight = layer.weight
    assert layer.cuda().cuda().weight is weight
    assert weight.cuda() is weight


def test_tensors_with_no_plain_storage_move_too():
    assert torch.eye(2).to_sparse().cuda().cpu().to_dense().tolist() == [[1, 0], [0, 1]]
    assert torch.vmap(lambda row: row.cuda().cpu() + 1)(torch.ones(2)).tolist() == [2, 2]
    assert nn.LazyBatchNorm1d().cuda()(torch.rand(3, 2)).shape == (3, 2)
