"""Every way of calling reaches the NPU's kernels, forward and backward."""

import copy

import pytest
import torch
import torchvision
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torchvision.ops import deform_conv2d as early_alias

import deform_compat
from deform_compat.checking import reference
from deform_compat.checking.comparison import relative_error
from deform_compat.native.torchvision_op import arguments_of
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.calls import in_float64
from deform_compat.operators.conv.call import ConvTensors
from deform_compat.operators.conv.samples import random_conv
from deform_compat.operators.draw import random_grad
from tests.npu import recorded
from tests.npu.emulator import BACKWARD, FORWARD, GENERATIONS
from tests.support.calls import as_leaves, assert_matches_reference, ran_on, run, run_with_gradients
from tests.support.stand_ins import device

pytestmark = [pytest.mark.stand_in("npu"), pytest.mark.usefixtures("chip")]
each_mode = pytest.mark.parametrize("fast", [False, True], ids=["default", "fast"])


def through_torch_ops(input, offset, weight, bias, stride, padding, dilation, mask):
    call = random_conv().with_tensors((input, offset, weight, bias, mask))
    return torch.ops.torchvision.deform_conv2d(*arguments_of(call))


def checkpointed(*arguments):
    return checkpoint(torchvision.ops.deform_conv2d, *arguments, use_reentrant=False)


def probed(chip, **options):
    """A call past its probes and trials, so that the emulator's launches are its own."""
    call = random_conv(device="npu", **options)
    for version in (call, as_leaves(call)):
        with ran_on("npu"):
            run(version)
    chip.launches.clear()
    return call


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.predict = torch.nn.Conv2d(8, 27, 3, padding=1)
        self.deform = torchvision.ops.DeformConv2d(8, 8, 3, padding=1)

    def forward(self, image):
        predicted = self.predict(image)
        return self.deform(image, predicted[:, :18], predicted[:, 18:].sigmoid())


def test_unpatched_torchvision_falls_back_to_the_cpu():
    run(random_conv(device="npu"), early_alias)
    assert device.events.pop("cpu fallback") == 1


@each_mode
@pytest.mark.parametrize("function", [None, early_alias, through_torch_ops])
def test_one_launch_each_way(chip, fast, function):
    deform_compat.patch(fast=fast)
    assert_matches_reference(probed(chip), "npu", function)
    assert chip.launches == [FORWARD, BACKWARD]


def test_the_function_works_unpatched(chip):
    assert_matches_reference(probed(chip, mask=False, bias=False), "npu")
    assert chip.launches == [FORWARD, BACKWARD]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("mask", [True, False])
def test_a_call_copies_nothing_from_the_host_and_never_waits(chip, dtype, mask):
    deform_compat.patch()
    call = probed(chip, dtype=dtype, mask=mask, groups=4, offset_groups=2)
    grad = random_grad(call)
    device.events.clear()
    run_with_gradients(call, grad=grad)
    assert chip.launches == [FORWARD, BACKWARD]
    assert not any(device.events.values())
    random_grad(call).sum().item()  # This shows that the counters do count.
    counted = {event: count for event, count in device.events.items() if count}
    assert counted == {"upload": 1, "sync": 1}


def test_huaweis_recorded_gradients_through_torchvisions_function():
    input, weight, packed = (tensor.requires_grad_() for tensor in recorded.arguments())
    x, y, mask = packed.chunk(3, dim=1)
    offset = torch.stack([y, x], dim=2).flatten(1, 2)
    deform_compat.patch()
    with ran_on("npu"):
        torchvision.ops.deform_conv2d(input, offset, weight, padding=2, mask=mask).sum().backward()
    recorded.assert_gradients(input.grad, weight.grad, packed.grad)


@pytest.mark.usefixtures("_fresh_probes")
@pytest.mark.parametrize("capture", ["compile", "script", "trace"])
def test_captured_graphs(chip, capture):
    def layer(input, offset, weight, bias, mask):
        return torchvision.ops.deform_conv2d(input, offset, weight, bias, padding=(1, 1), mask=mask)

    if capture != "compile" and not hasattr(torch.jit, capture):
        pytest.skip(f"this torch has no torch.jit.{capture}")
    deform_compat.patch()
    call = random_conv(device="npu")
    if capture == "compile":
        graph = torch.compile(layer, backend="aot_eager", fullgraph=True)
    elif capture == "script":
        graph = torch.jit.script(layer)
    else:
        graph = torch.jit.trace(layer, call.tensors, check_trace=False)
        assert deform_compat.stats() == {"npu": 1}

    def run_graph(input, offset, weight, bias, stride, padding, dilation, mask):
        return graph(input, offset, weight, bias, mask)

    for _ in range(2):  # The first run includes the probes.
        chip.launches.clear()
        assert_matches_reference(call, "npu", run_graph)
    recomputed = [FORWARD] if capture == "compile" else []
    assert chip.launches == [FORWARD, *recomputed, BACKWARD]


@pytest.mark.usefixtures("_fresh_probes")
def test_the_first_call_may_be_in_a_checkpoint():
    call = random_conv(device="npu")
    deform_compat.patch()
    actual = run_with_gradients(call, checkpointed)
    torch.testing.assert_close(actual, run_with_gradients(call), rtol=0, atol=0)
    assert set(deform_compat.stats()) == {"npu"}


@pytest.mark.usefixtures("_fresh_probes")
@pytest.mark.parametrize(
    "context",
    [
        torch.inference_mode,
        lambda: torch.device("npu"),
        lambda: torch.autocast("npu", torch.float16),
        lambda: FlopCounterMode(display=False),
    ],
    ids=["inference", "default-device", "autocast", "dispatch-mode"],
)
def test_the_first_call_may_be_in_any_mode(context):
    call = random_conv(device="npu")
    deform_compat.patch()
    random_state = torch.get_rng_state()
    with context(), ran_on("npu"):
        output = run(call)
    assert torch.equal(output, run(call))
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.usefixtures("_fresh_probes")
def test_the_first_call_may_be_under_vmap():
    call = random_conv(device="npu")
    deform_compat.patch()
    outputs = torch.vmap(lambda input: run(call._replace(input=input)))(call.input[None])
    assert torch.equal(outputs[0], run(call))
    assert deform_compat.stats() == {"npu": 2}


@each_mode
@pytest.mark.parametrize("chip", GENERATIONS, indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("half_input", [False, True])
def test_a_block_under_autocast(chip, fast, dtype, half_input):
    torch.manual_seed(0)
    block = Block()
    image = torch.randn(2, 8, 6, 7)
    expected = block(image)
    deform_compat.patch(fast=fast)
    image = image.to("npu", dtype if half_input else torch.float32)
    with torch.autocast("npu", dtype), ran_on("npu"):
        output = block.to("npu")(image)
    output.sum().backward()
    assert output.dtype == image.dtype
    assert relative_error(output, expected) < 4 * torch.finfo(dtype).eps
    for parameter in block.parameters():
        assert parameter.grad.dtype == torch.float32
        assert parameter.grad.any()
    assert chip.launches[-2:] == [FORWARD, BACKWARD]


def test_training_follows_torchvision_on_a_cpu():
    def losses(block, image):
        optimizer = torch.optim.SGD(block.parameters(), lr=0.5, foreach=False)
        for _ in range(5):
            optimizer.zero_grad()
            loss = (block(image) - image).square().mean()
            loss.backward()
            optimizer.step()
            yield loss.item()

    torch.manual_seed(0)
    block = Block()
    image = torch.randn(2, 8, 6, 7)
    expected = list(losses(copy.deepcopy(block), image))
    deform_compat.patch()
    with ran_on("npu", calls=5):
        actual = list(losses(block.to("npu"), image.to("npu")))
    assert actual == pytest.approx(expected, rel=1e-3)
    assert actual[-1] < 0.9 * actual[0]


@pytest.mark.parametrize("function", [None, early_alias])
@pytest.mark.parametrize("spread", [2.0, 0.0])
def test_double_backward(function, spread):
    def penalty_gradients(call, convolve):
        first = torch.autograd.grad(convolve(call).square().sum(), call.tensors, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), call.tensors)

    torch.npu.conv.allow_hf32 = False
    deform_compat.patch()
    call = random_conv(device="npu", spread=spread)
    with ran_on("npu"):
        actual = penalty_gradients(as_leaves(call), lambda call: run(call, function))
    exact = as_leaves(in_float64(call))._replace(zero_edge=True)
    for ours, expected in zip(actual, penalty_gradients(exact, reference.expected_output)):
        assert relative_error(ours, expected) < 2e-5


def test_the_offset_gradient_is_zero_at_minus_one_unlike_torchvision():
    _, stock = run_with_gradients(random_conv(spread=0.0), early_alias)
    _, ours = assert_matches_reference(random_conv(spread=0.0, device="npu"), "npu")
    # These are the first tap's y, along the top row.
    assert ConvTensors(*stock).offset[:, 0, 0, 1:].all()
    assert not ConvTensors(*ours).offset[:, 0, 0, 1:].any()


@each_mode
def test_deform_aggregate_runs_on_grid_sample(fast):
    deform_compat.patch(fast=fast)
    assert_matches_reference(random_aggregate(device="npu"), "grid_sample")
