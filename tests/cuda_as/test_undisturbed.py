"""What worked without the setting works with it, although torch's functions are wrapped."""

import copy
import inspect
import pickle
from typing import Optional

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torchvision import tv_tensors

import deform_compat
from deform_compat.testing import assert_model_matches
from tests.cuda_as.helpers import assert_on
from tests.extensions.helpers import needs_jit

pytestmark = pytest.mark.usefixtures("_on_the_cpu")


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_torchs_own_training_tools_work():
    layer = nn.DataParallel(nn.LazyLinear(2).cuda())
    (batch,) = torch.utils.data.DataLoader(torch.ones(3, 4), batch_size=3, pin_memory=True)
    with torch.random.fork_rng():
        torch.utils.checkpoint.checkpoint(layer, batch.cuda(), use_reentrant=False).sum().backward()
    before = layer.module.bias.detach().clone()
    torch.optim.AdamW(layer.parameters()).step()
    assert (layer.module.bias < before).all()


def test_a_device_context_still_places_tensors():
    with torch.device("meta"):
        assert torch.zeros(1).is_meta
        assert torch.as_tensor([1]).is_meta
        assert nn.Linear(1, 1).weight.is_meta
        assert_on("cpu", torch.zeros(1, device="cuda"), [0])


def test_an_image_keeps_its_type():
    """torchvision holds ``Tensor.to`` in a set, which it made before the patch."""
    image = tv_tensors.Image(torch.ones(1, 2, 2))
    assert type(image.to(torch.uint8)) is type(image.cuda()) is tv_tensors.Image


def test_a_mode_recognises_the_functions_that_it_sees():
    seen = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    with Watching():
        torch.zeros(1).to(torch.float64)
    assert len(seen) == 2
    assert seen[0] is torch.zeros
    assert seen[1] is torch.Tensor.to


@pytest.mark.skipif(torch.__version__ < "2.7", reason="it cannot export a tensor of dynamic sizes")
def test_an_export_keeps_a_size_that_goes_into_a_tensor_dynamic():
    class Length(nn.Module):
        def forward(self, x):
            return x * torch.tensor([x.shape[0]], device="cuda")

    dynamic = [{0: torch.export.Dim("length")}]
    program = torch.export.export(Length(), (torch.ones(2),), dynamic_shapes=dynamic, strict=False)
    assert program.module()(torch.ones(3)).tolist() == [3, 3, 3]


def test_a_wrapper_looks_like_its_original():
    assert (torch.zeros.__name__, torch.zeros.__module__) == ("zeros", "torch")
    assert "Returns a tensor filled" in torch.zeros.__doc__
    assert "device_ids" in inspect.signature(nn.parallel.DistributedDataParallel).parameters
    assert copy.deepcopy(torch.zeros) is torch.zeros


@pytest.mark.parametrize("find", ["torch.zeros", "torch.Tensor.to", "torch.cuda.empty_cache"])
def test_a_pickled_function_loads_without_us(find):
    stored = pickle.dumps(eval(find))
    assert b"deform_compat" not in stored
    deform_compat.unpatch()
    assert pickle.loads(stored) is eval(find)


def test_a_wrapped_class_can_be_used_as_ever():
    class Counting(torch.Generator):
        def twice(self):
            return 2 * self.initial_seed()

    assert Counting().manual_seed(4).twice() == 8
    assert isinstance(Counting(), torch.Generator)
    assert isinstance(torch.default_generator, torch.Generator)
    assert not isinstance(torch.Generator(), Counting)
    assert issubclass(torch.cuda.ExternalStream, torch.cuda.Stream)
    assert not isinstance(1, torch.cuda.Stream)  # In some releases, its base is abstract.
    assert type(torch.Generator()) in {torch.Generator: "a table by type"}
    assert Optional[torch.Generator] == Optional[type(torch.default_generator)]


def ordinary(x):
    return x.to(torch.float64) + torch.zeros(2, device=x.device) + torch.as_tensor(x).new_ones(2)


class OnCuda(nn.Module):
    def forward(self, x):
        return x.cuda() + 1 + torch.ones_like(x, device="cuda") + x.to("cuda:0")


@needs_jit
@pytest.mark.filterwarnings("ignore")
def test_torchscript_knows_the_wrappers():
    assert torch.jit.script(ordinary)(torch.ones(2)).tolist() == [2, 2]


def seeded():
    generator = torch.Generator()
    generator.manual_seed(3)
    return torch.rand(2, generator=generator)


@needs_jit
@pytest.mark.skipif(torch.__version__ < "2.2", reason="its TorchScript has no generators")
@pytest.mark.filterwarnings("ignore")
def test_torchscript_knows_a_wrapped_class():
    assert torch.equal(torch.jit.script(seeded)(), seeded())


CAPTURES = {
    "compile": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "trace": lambda model, x: torch.jit.trace(model, x),
    "fx": lambda model, x: pickle.loads(pickle.dumps(torch.fx.symbolic_trace(model))),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("_fresh_dynamo")
@pytest.mark.parametrize("way", ["compile", "export", "fx", pytest.param("trace", marks=needs_jit)])
def test_a_model_that_names_cuda_is_captured_whole(way):
    x = torch.ones(2)
    assert_on("cpu", CAPTURES[way](OnCuda(), x)(x), [4, 4])


@pytest.mark.usefixtures("_fresh_dynamo")
def test_compiled_code_may_use_the_runtime():
    def step(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = ordinary(x).to(torch.cuda.current_device())
        torch.cuda.synchronize()
        return x + torch.cuda.max_memory_allocated() + torch.cuda.get_device_capability()[0]

    assert torch.compile(step, backend="aot_eager")(torch.ones(2)).tolist() == [2, 2]


def test_a_model_that_names_cuda_can_be_checked():
    def model(image):
        offset = torch.rand(1, 18, 3, 3, device="cuda")
        return deform_compat.deform_conv2d(image.cuda(), offset, torch.ones(1, 1, 3, 3).cuda())

    assert_model_matches(model, torch.rand(1, 1, 5, 5))
    assert deform_compat.stats()["native"] > 0
