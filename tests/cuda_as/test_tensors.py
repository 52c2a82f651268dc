"""A tensor that is asked for on CUDA is on the target."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import _device

import deform_compat
from deform_compat.cuda_as.table import ROWS
from tests.cuda_as.helpers import assert_on
from tests.support.calls import ran_on


def under_a_device_context():
    with torch.device("cuda"):
        return torch.ones(2)


def as_the_default_device():
    torch.set_default_device("cuda:0")
    try:
        return torch.ones(2)
    finally:
        torch.set_default_device(None)


def as_the_default_type():
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    try:
        return torch.ones(2)
    finally:
        torch.set_default_tensor_type("torch.FloatTensor")


def ones():
    return torch.ones(2)


FORMS = {
    "cuda()": lambda: ones().cuda(),
    "cuda(0)": lambda: ones().cuda(0, non_blocking=True),
    "cuda(device=)": lambda: ones().cuda(device=torch.device("cuda:0")),
    "cuda(get_device())": lambda: ones().cuda(ones().cuda().get_device()),
    "a name from get_device()": lambda: ones().to(f"cuda:{ones().cuda().get_device()}"),
    "cuda(x.device)": lambda: ones().cuda(ones().cuda().device),
    "to(str)": lambda: ones().to("cuda:0"),
    "to(int)": lambda: ones().to(0),
    "to(numpy int)": lambda: ones().to(np.int64(0)),
    "to(device, dtype)": lambda: ones().long().to(torch.device("cuda"), torch.float32),
    "to(device=)": lambda: ones().to(device="cuda", non_blocking=True),
    "to(current_device())": lambda: ones().to(torch.cuda.current_device()),
    "device=str": lambda: torch.ones(2, device="cuda"),
    "device=int": lambda: torch.full((2,), 1.0, device=0),
    "tensor": lambda: torch.tensor([1.0, 1.0], device="cuda"),
    "as_tensor": lambda: torch.as_tensor(np.ones(2), torch.float32, "cuda"),
    "asarray": lambda: torch.asarray([1.0, 1.0], device="cuda"),
    "like": lambda: torch.ones_like(ones(), device="cuda"),
    "new": lambda: ones().new_ones(2, device=0),
    "pinned": lambda: torch.ones(2, pin_memory=True).pin_memory().cuda(),
    "FloatTensor": lambda: torch.cuda.FloatTensor([1, 1]),
    "FloatTensor(size)": lambda: torch.cuda.FloatTensor(size=(2,), device=0).fill_(1),
    "FloatTensor(tensor)": lambda: torch.cuda.FloatTensor(ones().cuda()),
    "type(class)": lambda: ones().long().type(torch.cuda.FloatTensor),
    "type(name)": lambda: ones().long().type("torch.cuda.FloatTensor"),
    "with torch.device": under_a_device_context,
    "set_default_device": as_the_default_device,
    "set_default_tensor_type": as_the_default_type,
    "Module.cuda": lambda: nn.LayerNorm(2).cuda().weight,
    "Module.to": lambda: nn.LayerNorm(2).to(0).weight,
    "Module(device=)": lambda: nn.LayerNorm(2, device="cuda").weight,
}


@pytest.mark.filterwarnings("ignore:torch.set_default_tensor_type")
@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_on_the_target(target, form):
    tensor = FORMS[form]()
    assert_on(target, tensor, [1, 1])
    assert tensor.dtype == torch.float32
    assert ones().is_cpu


def test_so_it_is_in_another_thread_and_in_a_backward(target):
    with ThreadPoolExecutor(1) as pool:
        assert_on(target, pool.submit(FORMS["device=str"]).result(), [1, 1])

    class Doubles(torch.autograd.Function):
        @staticmethod
        def forward(ctx, input):
            return input * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * torch.full((2,), 2.0, device="cuda")

    input = ones().requires_grad_()
    Doubles.apply(input.cuda()).sum().backward()
    assert_on("cpu", input.grad, [2, 2])


def test_a_generator_draws_the_same_numbers_again(target):
    def draw():
        generator = torch.Generator("cuda").manual_seed(3)
        return torch.rand(2, device="cuda", generator=generator)

    assert isinstance(torch.Generator("cuda"), torch.Generator)
    if target != "lazy":  # It ignores or refuses a generator, with or without us.
        assert_on(target, draw(), draw().cpu().tolist())


def test_a_tensor_type_knows_its_instances(target):
    tensor = ones().cuda()
    assert isinstance(tensor, torch.cuda.FloatTensor)
    assert not isinstance(tensor, torch.cuda.LongTensor)
    assert not isinstance([1.0], torch.cuda.FloatTensor)
    assert torch.cuda.LongTensor.dtype == torch.cuda.LongTensor([1]).dtype == torch.int64


def test_a_deformable_call_runs_on_the_target(target):
    deform_compat.patch(cuda_as=target, backend="portable")
    input, offset, weight = torch.rand(1, 2, 5, 5), torch.zeros(1, 18, 3, 3), torch.rand(3, 2, 3, 3)
    with ran_on("portable"):
        output = deform_compat.deform_conv2d(input.cuda(), offset.cuda(), weight.cuda())
    assert output.device.type == target
    assert not output.is_cuda
    torch.testing.assert_close(output.cpu(), nn.functional.conv2d(input, weight))


def test_other_devices_and_other_arguments_are_left_alone(target):
    assert torch.ones(2, device="meta").is_meta
    assert ones().to("meta").is_meta
    assert ones().to(torch.float64).is_cpu
    assert ones().to(ones().double()).dtype == torch.float64
    assert ones().type(torch.LongTensor).is_cpu
    assert ones().type() == "torch.FloatTensor"
    assert torch.Generator().device.type == "cpu"


@pytest.mark.usefixtures("_on_the_cpu")
@pytest.mark.parametrize("name", ["cuda:x", "cuda:0,1", "cuda0", "cudaa"])
def test_a_name_that_torch_refuses_is_still_refused(name):
    with pytest.raises(RuntimeError, match="device"):
        ones().to(name)


def test_every_factory_that_torch_lists_is_in_the_table():
    wrapped = {row.path.rpartition(".")[2] for row in ROWS}
    factories = {one.__name__.removeprefix("fft_") for one in _device._device_constructors()}
    assert factories - wrapped <= {
        "fill",
        "vander",
    }  # Old releases list these, which take no device.
