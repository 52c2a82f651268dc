"""``assert_model_matches`` sees any result, passes any right model, and leaves it as it was."""

import collections
import dataclasses
import functools
import itertools
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import deform_compat
from deform_compat.testing import assert_model_matches
from tests.support.calls import assert_same_bits
from tests.support.faults import FAULTS, plant
from tests.support.networks import ConvBlock

IMAGE = torch.linspace(-2, 2, 240).sin().mul(9).sin().view(2, 4, 5, 6)


@pytest.fixture(autouse=True)
def _patched():
    deform_compat.patch(fast=True)
    torch.manual_seed(0)


class Block(ConvBlock):
    """``finish(self, output)`` makes its result."""

    def __init__(self, finish=lambda self, y: y, **attributes):
        super().__init__(4)
        self.finish = finish
        vars(self).update(attributes)

    def forward(self, x):
        return self.finish(self, super().forward(x))

    def predict_mean(self, x):
        return self.eval().forward(x).mean()


@dataclasses.dataclass
class Slots:
    __slots__ = ("maps",)
    maps: object


class Callable(SimpleNamespace):
    def __call__(self): ...


class Annotated(list):
    def __init__(self, maps):
        self.maps = maps


RESULTS = {
    "slots": Slots,
    "deque": lambda y: collections.deque([y]),
    "float": lambda y: y.sum().item(),
    "int": lambda y: int(y.abs().sum()),
    "text": lambda y: {"label": f"{y.abs().sum():.0f}"},
    "array": lambda y: np.array(y.tolist()),
    "NumPy number": lambda y: np.float32(y.sum().item()),
    "array of objects": lambda y: np.array([None, y.sum().item()]),
    "set": lambda y: {y.sum().item()},
    "generator": lambda y: (row for row in y),
    "callable object": lambda y: Callable(maps=y),
    "attribute of a list": Annotated,
    "complex": lambda y: torch.complex(y * 0, y),
    "sparse": lambda y: y.detach().to_sparse(),
    "one index of many": lambda y: torch.arange(10**4).clamp(min=int(y.abs().sum() > 150)),
    "length": lambda y: [None] * int(y.abs().sum()),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_a_result_is_compared_however_it_is_returned(kind):
    wrap, scales = RESULTS[kind], itertools.chain([1], itertools.repeat(50))
    assert_model_matches(Block(lambda self, y: wrap(y)), IMAGE)
    with pytest.raises(AssertionError, match=r"^the (length of )?output"):
        assert_model_matches(Block(lambda self, y: wrap(y * next(scales))), IMAGE)


@pytest.mark.parametrize(
    "wrap",
    [lambda y: lambda: y, lambda y: threading.Lock(), lambda y: itertools.repeat(0)],
    ids=["closure", "C object", "endless"],
)
def test_a_result_that_it_cannot_look_into_is_an_error(wrap):
    with pytest.raises(TypeError, match=r"^the output\.1 .* we cannot"):
        assert_model_matches(Block(lambda self, y: (y, wrap(y))), IMAGE)


def with_the_previous_frame(self, y):
    self.previous = y if self.previous is None else y + self.previous.detach()
    return self.previous


def with_a_memory(self, y):
    self.memory.frames.append(y.detach())
    self.memory.counts["frames"] += 1
    self.memory.total.add_(y.detach().mean())
    self.memory.array += 1
    self.conv.weight.data.mul_(0.5)
    return y * (len(self.memory.frames) + self.memory.total + float(self.memory.array))


def with_own_noise(self, y):
    noise = self.numpys.random() + self.pythons.random()
    return y + torch.randn(y.shape, generator=self.generator) + noise


def near_ties(self, y):
    """The rounding of the layer picks which of equal scores come first."""
    scores = (y.double() * 1e6).sin().flatten() * 1e-7
    best = scores.topk(20).indices
    return best, y.flatten()[best]


def memory():
    frames, counts = collections.deque(maxlen=2), collections.Counter()
    return SimpleNamespace(frames=frames, counts=counts, total=torch.ones(()), array=np.ones(()))


def generators():
    return {
        "generator": torch.Generator(),
        "numpys": np.random.default_rng(0),
        "pythons": random.Random(0),
    }


def normed():
    layers = [(Block(), nn.BatchNorm2d(4), nn.ReLU()) for _ in range(4)]
    for block, *_ in layers:
        block.forward = lambda x, b=block: b.conv(
            x, b.predict(x)[:, :18]
        )  # its bias meets the norm
    return nn.Sequential(*itertools.chain(*layers)).bfloat16()


RIGHT_MODELS = {
    "bfloat16 with a bias before a norm": normed,
    "state in an attribute": lambda: Block(with_the_previous_frame, previous=None),
    "state in other objects": lambda: Block(with_a_memory, memory=memory()),
    "its own generators": lambda: Block(with_own_noise, **generators()),
    "lazy layers": lambda: nn.Sequential(nn.LazyConv2d(4, 1), nn.LazyBatchNorm2d(), Block()),
    "top-k among near ties": lambda: Block(near_ties),
}


def image_for(name):
    return IMAGE.bfloat16() if "bfloat16" in name else IMAGE


@pytest.mark.parametrize("name", RIGHT_MODELS)
def test_a_right_model_passes_and_goes_on_as_if_it_had_not_run(name):
    def two_steps(is_checked):
        torch.manual_seed(0)
        model = RIGHT_MODELS[name]()
        if is_checked:
            assert_model_matches(model, image_for(name))
        kinds = [repr(type(one)) for one in (*model.modules(), *model.parameters())]
        return kinds, [model(image_for(name)) for _ in range(2)], dict(model.state_dict())

    (kinds, *found), (expected_kinds, *expected) = two_steps(True), two_steps(False)
    assert kinds == expected_kinds
    assert_same_bits(found, expected)


@pytest.mark.parametrize("name", RIGHT_MODELS)
@pytest.mark.parametrize("fault", ["swapped axes", "an error of 5%"])
def test_a_planted_fault_is_still_caught_in_it(monkeypatch, name, fault):
    if fault in FAULTS:
        FAULTS[fault](monkeypatch, ConvBlock.operator, "cpu")
    else:
        plant(monkeypatch, ConvBlock.operator, "cpu", "output")
    with pytest.raises(AssertionError, match="conv is the first layer that differs"):
        assert_model_matches(RIGHT_MODELS[name](), image_for(name))


def test_so_is_one_that_only_a_whole_layer_shows(monkeypatch):
    def spoil(output):
        return output.index_fill(2, torch.tensor([20]), 0)

    plant(monkeypatch, ConvBlock.operator, "cpu", "output", spoil)
    with pytest.raises(AssertionError, match=r"^conv is the first .* its output is off by"):
        assert_model_matches(Block(), torch.randn(1, 4, 88, 88))


def _through_a_list(model):
    models = [model]
    return lambda x: models[0](x)


CALLERS = {
    "method": lambda model: model.predict_mean,
    "closure": lambda model: lambda x: model.eval().forward(x),
    "partial": lambda model: functools.partial(Block.predict_mean, model),
    "argument": lambda model: functools.partial(assert_model_matches, Block.predict_mean, model),
    "object": lambda model: SimplePredictor(model),
    "unnamed": _through_a_list,
}


class SimplePredictor:
    def __init__(self, model):
        self.model, self.calls = model, 0

    def __call__(self, x):
        self.calls += 1
        return self.model(x) * self.calls


@pytest.mark.parametrize("kind", CALLERS)
def test_it_takes_whatever_calls_a_model(monkeypatch, kind):
    model = Block(with_the_previous_frame, previous=None)
    caller = CALLERS[kind](model)
    check = caller if kind == "argument" else functools.partial(assert_model_matches, caller)
    check(IMAGE)
    assert (model.previous, model.training) == (None, True)
    assert [parameter.grad for parameter in model.parameters()] == [None] * 4
    assert not nn.modules.module._global_forward_pre_hooks

    scales = itertools.count(1)
    model.predict.bias.register_hook(lambda grad: grad * next(scales))
    with pytest.raises(AssertionError, match=r"^the gradient of .*predict\.bias is off"):
        check(IMAGE)


def test_a_graph_that_the_user_holds_stays_usable():
    model = nn.Sequential(nn.BatchNorm2d(4), Block())
    early, late = (model(IMAGE).sum() for _ in range(2))
    expected = torch.autograd.grad(early, [*model.parameters()])
    assert_model_matches(model, IMAGE)
    assert_same_bits(torch.autograd.grad(late, [*model.parameters()]), expected)


class Stepper(Block):
    def __init__(self):
        super().__init__()
        self.optimizer = torch.optim.Adam(self.parameters())

    def step(self, x):
        loss = self(x * x.scale).square().mean()
        loss.backward()
        self.optimizer.step()
        return loss


def test_a_training_step_with_its_own_backward_and_optimizer():
    model, image = Stepper(), IMAGE.clone()
    before, image.scale = model.conv.weight.clone(), 2
    assert_model_matches(model.step, image)
    assert_same_bits(model.conv.weight, before)
    assert not model.optimizer.state


def test_a_function_that_goes_on_from_the_users_graph():
    backbone, scale = nn.Conv2d(4, 4, 1), torch.ones((), requires_grad=True)
    features, runner = backbone(IMAGE).tanh(), SimpleNamespace(model=Block())
    assert_model_matches(lambda: runner.model.predict_mean(features * scale))
    assert (backbone.weight.grad, scale.grad, runner.model.training) == (None, None, True)
    features.sum().backward()
    assert backbone.weight.grad.any()


@pytest.mark.skipif(not torch.distributed.is_gloo_available(), reason="this torch has no gloo")
def test_a_distributed_model_goes_on_training(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(Block(), static_graph=True)
        assert_model_matches(model, IMAGE)
        model(IMAGE).sum().backward()
        assert model.module.conv.weight.grad.any()
    finally:
        torch.distributed.destroy_process_group()
