"""On a CPU, a move copies where a move to or from a GPU would."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torchvision import tv_tensors

pytestmark = pytest.mark.usefixtures("_on_the_cpu")
remembers_storages = pytest.mark.skipif(torch.__version__ < "2.2", reason="it forgets our marks")

MOVES = {
    "cuda": lambda array: torch.from_numpy(array).cuda(),
    "to": lambda array: torch.from_numpy(array).to("cuda"),
    "a slice": lambda array: torch.from_numpy(array)[:1].to(0),
    "as_tensor": lambda array: torch.as_tensor(array, device="cuda"),
    "FloatTensor": lambda array: torch.cuda.FloatTensor(array),
    "an image": lambda array: tv_tensors.Image(torch.from_numpy(array)[None]).cuda().flatten(),
    "DataParallel": lambda array: nn.DataParallel(nn.Identity())(torch.from_numpy(array)),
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


def under_a_device_context():
    with torch.device("cuda"):
        return nn.BatchNorm1d(2)


NORMS = {
    "moved": lambda: nn.BatchNorm1d(2).cuda(),
    "copied": lambda: copy.deepcopy(nn.BatchNorm1d(2).cuda()),
    "converted": lambda: nn.BatchNorm1d(2).double().cuda().float(),
    "made there": under_a_device_context,
}


def train(norm):
    nn.init.zeros_(norm.weight)
    norm(torch.full((3, 2), 5.0).cuda())


def assert_untrained(state):
    assert state["weight"].tolist() == [1, 1]
    assert state["running_mean"].tolist() == [0, 0]


@pytest.mark.parametrize("norm", NORMS)
def test_a_snapshot_does_not_follow_the_training(norm):
    norm = NORMS[norm]()
    best = {name: value.cpu() for name, value in norm.state_dict().items()}
    train(norm)
    assert_untrained(best)


@remembers_storages
def test_nor_does_one_that_names_the_cpu():
    norm = nn.BatchNorm1d(2).cuda()
    best = {name: value.to("cpu") for name, value in norm.state_dict().items()}
    train(norm)
    assert_untrained(best)
    assert best["weight"].to("cpu") is best["weight"]


def test_nor_does_one_from_before_the_move():
    norm = nn.BatchNorm1d(2)
    first = norm.state_dict()
    train(norm.cuda())
    assert_untrained(first)


def test_a_result_with_a_gradient_is_copied_and_passes_it_on():
    leaf = torch.ones(2, requires_grad=True)
    result = leaf * 3
    result.cuda().mul_(2).sum().backward()
    assert (result.tolist(), leaf.grad.tolist()) == ([3, 3], [6, 6])


def test_a_leaf_that_stays_does_not_take_the_data_set_with_it():
    images = torch.ones(2, 2)
    images[0].requires_grad_().cuda()
    images[1].cuda().zero_()
    assert images.tolist() == [[1, 1], [1, 1]]


@pytest.mark.usefixtures("_fresh_dynamo")
@pytest.mark.parametrize("move", ["cuda", "cpu"])
def test_compiled_code_copies_too(move):
    if move == "cpu" and torch.__version__ < "2.3":
        pytest.skip("it compiles on tensors that have no methods of their own")
    x = torch.ones(1)
    assert torch.compile(lambda x: getattr(x, move)().add_(1), backend="aot_eager")(x).item() == 2
    assert x.item() == 1


def test_a_parameter_stays_the_one_that_is_trained():
    layer = nn.Linear(2, 2)
    weight = layer.weight
    assert layer.cuda().cuda().weight is weight
    assert weight.cuda() is weight
    on_the_host = nn.Parameter(torch.ones(1))
    assert on_the_host.cpu() is on_the_host


def test_tensors_with_no_plain_storage_move_too():
    assert torch.eye(2).to_sparse().cuda().cpu().to_dense().tolist() == [[1, 0], [0, 1]]
    assert torch.vmap(lambda row: row.cuda().cpu() + 1)(torch.ones(2)).tolist() == [2, 2]
    assert nn.LazyBatchNorm1d().cuda()(torch.rand(3, 2)).shape == (3, 2)
