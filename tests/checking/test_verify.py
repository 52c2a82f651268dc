"""``verify=True``."""

import math

import pytest
import torch
from hypothesis import given, settings
from torch.fx.experimental.proxy_tensor import make_fx

import deform_compat
from deform_compat.checking import reference
from deform_compat.core.device import Device
from deform_compat.core.dtypes import FLOAT_DTYPES, dtype_name
from deform_compat.operators import crops
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.conv import CONV
from deform_compat.operators.conv.samples import random_conv
from deform_compat.operators.draw import random_grad
from tests.support.calls import as_leaves, assert_same_bits, ran_on, run
from tests.support.faults import plant
from tests.support.parity.strategies import aggregations, convolutions
from tests.support.ways import each_way, needs_torchvision_float16

each_operator = pytest.mark.parametrize("make", [random_conv, random_aggregate])


@pytest.fixture(autouse=True)
def _verifying(_unpatched):
    deform_compat.patch(backend="portable", verify=True)


@pytest.fixture(params=["whole", "in crops"])
def _either_way(request, monkeypatch):
    if request.param == "in crops":
        monkeypatch.setattr(crops, "WHOLE_CALL_BUDGET", 0)


@pytest.fixture
def references(monkeypatch):
    """The calls that the reference computed."""
    calls, output = [], reference.expected_output
    monkeypatch.setattr(
        reference, "expected_output", lambda call: calls.append(call) or output(call)
    )
    return calls


@each_way
def test_a_wrong_output_raises_every_time_with_the_back_end_shapes_and_error(way, monkeypatch):
    plant(monkeypatch, CONV, "portable", "output")
    for mode in (torch.enable_grad, torch.inference_mode):
        message = r"(?s)portable back end.*input 2x8x7x9.*output is off by 0\.05"
        with pytest.raises(AssertionError, match=message), mode():
            run(random_conv(), way)


@each_operator
@pytest.mark.usefixtures("_either_way")
def test_each_wrong_result_is_named(make, monkeypatch):
    call = as_leaves(make())
    for result, name in [("output", "  output"), *enumerate(call.operator.names)]:
        with monkeypatch.context() as context:
            plant(context, call.operator, "portable", result)
            with pytest.raises(AssertionError, match=f"{name} is off"):
                run(call)


@pytest.mark.parametrize(
    ("make", "options"), [(random_conv, convolutions), (random_aggregate, aggregations)]
)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=dtype_name)
def test_right_results_pass_in_crops(make, options, dtype, monkeypatch, references):
    monkeypatch.setattr(crops, "WHOLE_CALL_BUDGET", 0)

    @settings(max_examples=5)
    @given(options())
    def passes(options):
        with ran_on("portable"):
            run(as_leaves(make(dtype=dtype, **options)))

    passes()
    assert references


@pytest.mark.usefixtures("_either_way")
def test_sums_that_cancel_or_overflow_raise_no_false_alarm(references):
    call = random_conv(padding=0, mask=False, bias=False, spread=0.3)
    weight = call.weight - call.weight.mean(dim=(1, 2, 3), keepdim=True)
    inside = call.offset.clone()
    inside[:, :, :2], inside[..., :2], inside[:, :, -2:], inside[..., -2:] = 0, 0, 0, 0
    half = random_conv(dtype=torch.float16)
    with ran_on("portable", 2):
        run(as_leaves(call._replace(input=call.input * 0 + 0.7, offset=inside, weight=weight)))
        assert run(as_leaves(half._replace(input=half.input * 6e4))).isinf().any()
    assert references


def test_a_large_layer_costs_the_reference_little_and_its_last_pixel_counts(
    references, monkeypatch
):
    call = as_leaves(random_conv(size=(90, 100), batch=3))
    run(call)
    assert [part.output_shape for part in references] == [(1, 8, 8, 8)] * 3
    assert max(part.input.numel() for part in references) <= 8 * 18 * 18

    def spoil(output):
        output[-1, -1, -1, -1] += 0.1
        return output

    plant(monkeypatch, CONV, "portable", "output", spoil)
    with pytest.raises(AssertionError, match="output is off"), torch.no_grad():
        run(call)


def test_only_the_first_call_of_a_shape_is_compared_until_the_next_patch(references):
    for size in (5, 5, 6, 5):
        run(random_conv(size=size))
    assert len(references) == 2
    deform_compat.patch(verify=True)
    run(random_conv(size=5))
    assert len(references) == 3


def test_a_call_that_cannot_be_checked_leaves_its_shape_to_the_next(monkeypatch):
    plant(monkeypatch, CONV, "portable", "output")
    call = random_conv()
    run(call._replace(offset=call.offset * math.nan))
    with monkeypatch.context() as context:
        context.setattr(Device, "is_capturing_launches", lambda _: True)
        run(call)
    with pytest.raises(AssertionError):
        run(call)


@each_operator
@pytest.mark.parametrize("result", ["output", 1])
def test_compiled_graphs(make, result, monkeypatch):
    call = make()
    plant(monkeypatch, call.operator, "portable", result)
    torch._dynamo.reset()
    options = (
        {"padding": 1} if make is random_conv else {"padding": 1, "kernel_size": 3, "groups": 2}
    )
    function = torch.compile(getattr(deform_compat, call.operator.name), backend="aot_eager")
    with pytest.raises(AssertionError, match="is off by"):
        function(*as_leaves(call).tensors[:3], **options).sum().backward()


def test_torch_func(references, monkeypatch):
    call = random_conv()

    def per_sample_gradients():
        gradient = torch.func.grad(lambda input: run(call._replace(input=input)).sum())
        return torch.vmap(gradient, in_dims=1)(torch.stack([call.input, -call.input], dim=1))

    per_sample_gradients()
    assert len(references) == 1
    deform_compat.patch(verify=True)
    monkeypatch.setattr(CONV, "decomposition", lambda call: call.input)
    with pytest.raises(AssertionError, match="output is off"):
        per_sample_gradients()


def test_a_call_with_symbolic_sizes_is_left_unchecked(references):
    def total(input, offset, weight):
        return deform_compat.deform_conv2d(input, offset, weight).sum()

    tensors = (torch.rand(2, 4, 7, 8), torch.rand(2, 18, 5, 6), torch.rand(6, 4, 3, 3))
    make_fx(torch.func.grad(total), tracing_mode="symbolic")(*tensors)
    assert not references


@each_way
def test_it_disturbs_no_results_hooks_counts_or_random_numbers(way, references):
    def observed():
        saved, call = [], as_leaves(random_conv())
        call.weight.register_hook(lambda grad: saved.append("hook"))
        state = torch.get_rng_state()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(0) or t, lambda t: t):
            with torch.autocast("cpu"), torch.device("meta"), ran_on("portable"):
                output = run(call, way)
        output.sum().backward()
        assert torch.equal(state, torch.get_rng_state())
        return output, [tensor.grad for tensor in call.tensors], len(saved)

    verified = observed()
    assert references
    deform_compat.patch(backend="portable")
    assert_same_bits(verified, observed())


@needs_torchvision_float16
def test_torchvisions_float16_fails_it():
    deform_compat.patch(backend="native", verify=True)
    with pytest.raises(AssertionError, match="native back end gives wrong results"):
        run(random_conv(dtype=torch.float16, size=(1, 300)))


@each_way
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_batched_gradients_on_native(way, references):
    call = as_leaves(random_conv())
    grads = torch.stack([random_grad(call), -random_grad(call)])

    def gradients(verify):
        with deform_compat.patched(verify=verify), ran_on("native"):
            return torch.autograd.grad(run(call, way), call.tensors, grads, is_grads_batched=True)

    assert_same_bits(gradients(True), gradients(False))
    assert references
