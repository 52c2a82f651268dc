"""mx_driving's fused kernel takes only the calls that it gets right."""

import sys
from types import ModuleType

import pytest
import torch
from torchvision.ops import deform_conv2d as early_alias

import deform_compat
from deform_compat.checking.comparison import measure, relative_error
from deform_compat.dispatch.routing import choose
from deform_compat.native.torchvision_op import arguments_of
from deform_compat.npu.mx_driving.conv import MxDrivingConv
from deform_compat.operators.attention.samples import random_attention
from deform_compat.operators.conv import CONV1D, CONV3D
from deform_compat.operators.conv.samples import random_conv
from deform_compat.operators.draw import random_grad
from tests.npu.shapes import unallocated_call
from tests.support.calls import (
    as_leaves,
    assert_close_to,
    assert_matches_reference,
    assert_same_bits,
    ran_on,
    run,
    run_with_gradients,
)
from tests.support.stand_ins import device

pytestmark = pytest.mark.stand_in("npu")


def layer(**options):
    shape = {"batch": 1, "size": (4, 5), "in_channels": 256, "out_channels": 64}
    return random_conv(**{"device": "npu", **shape, **options})


def why_not_fused(call):
    return "; ".join(run(call, deform_compat.explain).declined["mx_driving"])


@pytest.mark.parametrize("options", [{}, {"in_channels": 256, "dilation": 2, "padding": 2}])
def test_the_stand_in_drops_the_bias_and_ignores_dilation(fused, options):
    call = layer(bias=not options, **options)
    input, offset, weight, bias, mask = call.tensors
    window = call.window
    output = fused.modulated_deform_conv2d(
        input, offset, mask, weight, bias, window.stride, window.padding, window.dilation
    )
    assert not output.is_contiguous()
    assert relative_error(output, run(call)) > 0.05


@pytest.mark.parametrize("fast", [False, True], ids=["default", "fast"])
@pytest.mark.parametrize("function", [None, early_alias])
def test_a_call_inside_its_limits_runs_there_with_its_bias(chip, fused, fast, function):
    deform_compat.patch(fast=fast)
    chip.cost = 100
    assert_matches_reference(layer(), "mx_driving", function)
    assert fused.launches[-2:] == [(1, 256, 4, 5)] * 2
    if not fast:  # With fast, the npu back end has had a timing trial.
        assert chip.launches == []


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kernel": 5, "padding": 2}, "kernel (3, 3), got (5, 5)"),
        ({"in_channels": 200}, "multiples of 64, got 200 to 64"),
        ({"out_channels": 200}, "multiples of 64, got 256 to 200"),
        ({"in_channels": 256, "stride": 2}, "stride (1, 1)"),
        ({"in_channels": 256, "padding": 0}, "padding (1, 1)"),
        ({"in_channels": 512, "dilation": 2, "padding": 2}, "dilation (1, 1)"),
        ({"offset_groups": 2}, "one offset group"),
        ({"dtype": torch.float16}, "float32, got float16"),
        ({"groups": 64}, "multiple of 8 channels per group"),
        ({"in_channels": 576}, "at most 512 input channels"),
        ({"in_channels": 64, "size": (1, 257)}, "at most 256 columns"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_call_runs_on_npu(fused, options, reason):
    deform_compat.patch()
    assert reason in why_not_fused(layer(**options))
    assert_matches_reference(layer(**options), "npu")
    assert fused.launches == []


@pytest.mark.parametrize("options", [{"in_channels": 64}, {"groups": 8}], ids=str)
@pytest.mark.filterwarnings("error:deform_compat")
def test_layers_whose_gradient_it_misreads_train_on_npu(fused, options):
    call = layer(**options)
    wrong = [difference.name for difference in measure(MxDrivingConv(), call) if not difference.ok]
    assert wrong == ["grad_input", "grad_offset", "grad_weight", "grad_mask"]
    assert "backward is right only for" in why_not_fused(as_leaves(call))
    assert_matches_reference(call, "npu")
    with ran_on("mx_driving"):
        run(call)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_layer_that_trains_elsewhere_infers_on_it(chip, fused, mode):
    deform_compat.patch()
    call = as_leaves(layer(in_channels=64))
    with mode(), ran_on("mx_driving"):
        output = run(call, early_alias)
    assert (fused.launches[-1], chip.launches) == ((1, 64, 4, 5), [])
    assert_close_to(call, output, None, ())


@pytest.mark.parametrize("operator", [CONV1D, CONV3D], ids=lambda operator: operator.short_name)
def test_other_ranks_run_on_npu(fused, operator):
    deform_compat.patch()
    call = operator.sample(device="npu", batch=1, size=3, in_channels=64, out_channels=64)
    assert "it needs kernel (3, 3)" in "; ".join(choose(call, forced=None).declined["mx_driving"])
    with ran_on("npu"):
        run(call)


def test_calls_too_large_for_its_indices(fused):
    assert "32767 images" in why_not_fused(unallocated_call(batch=2**15))
    assert "32767 rows" in why_not_fused(unallocated_call(size=(2**15, 1)))
    assert "32-bit" in why_not_fused(unallocated_call(batch=64, size=(256, 256)))


def test_it_is_never_imported_for_the_user(chip, tmp_path, monkeypatch):
    (tmp_path / "mx_driving.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    assert why_not_fused(layer()) == "the program has not imported mx_driving"
    assert_matches_reference(layer(), "npu")
    assert "mx_driving" not in sys.modules


def test_a_version_without_the_function_is_passed_over(chip, monkeypatch):
    monkeypatch.setitem(sys.modules, "mx_driving", ModuleType("mx_driving"))
    assert "has no modulated_deform_conv2d" in why_not_fused(layer())


@pytest.mark.parametrize(
    "make",
    [lambda: layer(mask=False), lambda: random_attention(device="npu", depth=8)],
    ids=["conv", "attention"],
)
def test_a_call_copies_nothing_from_the_host_and_never_waits(fused, make):
    deform_compat.patch(backend="mx_driving")
    run_with_gradients(make())
    call = make()
    grad = random_grad(call)
    device.events.clear()
    with ran_on("mx_driving"):
        run_with_gradients(call, grad=grad)
    assert not any(device.events.values())


@pytest.mark.usefixtures("_fresh_probes")
def test_the_backward_operator_even_in_inference_mode(fused):
    deform_compat.patch()
    with torch.inference_mode():
        call = layer()
        arguments = (random_grad(call), *arguments_of(call))
        input, weight, offset, mask, bias = torch.ops.torchvision._deform_conv2d_backward(
            *arguments
        )
    _, expected = assert_matches_reference(layer(), "mx_driving")
    assert_same_bits((input, offset, weight, bias, mask), expected)


def test_a_compiled_graph_trains_on_it(chip, fused):
    deform_compat.patch()
    compiled = torch.compile(deform_compat.deform_conv2d, backend="aot_eager")
    assert_matches_reference(layer(), "mx_driving", compiled)
    assert chip.launches == []


@pytest.mark.usefixtures("_fresh_probes")
@pytest.mark.parametrize(
    "fault",
    [lambda output: output * 1.02, lambda output: 2 * output - output.detach()],
    ids=["forward", "backward"],
)
def test_a_faulty_fused_kernel_gives_way_to_npu(fused, fault):
    fused.fault = fault
    with pytest.warns(RuntimeWarning, match="mx_driving back end failed its probe"):
        assert_matches_reference(layer(), "npu")


def test_cpu_tensors_keep_their_route_and_bits(fused):
    call = layer(device="cpu")
    expected = run(call, early_alias)
    deform_compat.patch()
    with ran_on("native"):
        assert_same_bits(run(call), expected)
