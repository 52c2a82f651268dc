"""Calls that must get a clear error before any kernel runs."""

import math

import pytest
import torch

import deform_compat
from deform_compat.native import torchvision_op
from deform_compat.operators.conv.samples import random_conv
from deform_compat.operators.draw import random_grad
from tests.support.calls import assert_same_bits, run
from tests.support.processes import run_code
from tests.support.ways import each_swapped_way, each_way, operator

CALL = random_conv()
GOOD = {**CALL.tensors._asdict(), "stride": 1, "padding": 1, "dilation": 1}
INPUT, OFFSET, WEIGHT, BIAS, MASK = CALL.tensors

BAD = {
    "stride 0": ({"stride": 0}, "stride must be at least 1.*got 0"),
    "negative padding": ({"padding": (1, -1)}, "padding must be at least 0.*got -1"),
    "dilation 0": ({"dilation": 0}, "dilation must be at least 1.*got 0"),
    "huge stride": ({"stride": 2**32}, "stride .* at most 2147483647"),
    "no input channels": ({"input": INPUT[:, :0]}, "input has 0 channels.*in_channels"),
    "meta weight": ({"weight": WEIGHT.to("meta")}, "weight is on meta and input is on cpu"),
    "meta bias": (
        {"bias": BIAS.to("meta")},
        "Expected all tensors to be on the same device.*bias is on meta",
    ),
    "meta input": ({"input": INPUT.to("meta")}, "is on cpu and input is on meta"),
    "sparse offset": ({"offset": OFFSET.to_sparse()}, "offset must be a dense tensor"),
    "float64 weight": ({"weight": WEIGHT.double()}, "weight is float64, expected .* float32"),
    "float32 weight": (
        {"input": INPUT.half()},
        "weight is float32, expected the input's float16",
    ),
    "float64 offset": ({"offset": OFFSET.double()}, "offset is float64, expected .* float32"),
    "float16 mask": ({"mask": MASK.half()}, "mask is float16.*autocast"),
    "bool mask": ({"mask": MASK > 0}, "mask is bool"),
    "integer input": ({"input": INPUT.long()}, "input must be float32.*got int64"),
    "complex input": ({"input": INPUT.cfloat()}, "input must be float32.*got complex64"),
    "5-d offset": ({"offset": OFFSET[..., None]}, "offset must have 4 dimensions"),
    "3-d mask": ({"mask": MASK[0]}, "mask must have 4 dimensions"),
    "5-d weight": ({"weight": WEIGHT[:, :, None]}, "weight must have 4 dimensions"),
    "input channels": ({"input": INPUT[:, :7]}, "input has 7 channels.*weight.shape\\[1\\] = 8"),
    "weight groups": ({"weight": WEIGHT[:3, :4], "bias": None}, "3 output channels.*2 groups"),
    "offset groups": (
        {"offset": OFFSET.repeat(1, 3, 1, 1)},
        "which makes 3 offset groups.*8 channels",
    ),
    "few offset channels": ({"offset": OFFSET[:, :5]}, "the shape of the offset"),
    "shape before dtype": ({"offset": OFFSET[:, :5].double()}, "the shape of the offset"),
    "mask joined on": (
        {"offset": torch.cat([OFFSET, MASK], 1)},
        "offset.shape\\[1\\] is not valid.*multiple of 18.*got 27",
    ),
    "mask channels": ({"mask": MASK[:, :8]}, "mask.shape\\[1\\] is not valid: got 8, expected 9"),
    "bias length": ({"bias": BIAS[:3]}, "bias has shape \\(3,\\).*8 output channels"),
    "offset batch": ({"offset": OFFSET[:1]}, "batch size of offset: got 1, the input has 2"),
    "mask batch": ({"mask": MASK[:1]}, "batch size of mask"),
    "offset size": (
        {"padding": 0},
        "offset has height and width \\(7, 9\\), expected .*\\(5, 7\\)",
    ),
    "mask size": ({"mask": MASK[..., :8]}, "mask has height and width \\(7, 8\\)"),
    "no output": ({"dilation": 9}, "Calculated output size too small"),
}
# torchvision's Python wrapper or the operator's schema would turn these down first.
BAD_FOR_THE_FUNCTION = {
    "3-d input": ({"input": INPUT[0]}, "input must have 4 dimensions"),
    "no weight channels": ({"weight": WEIGHT[:, :0]}, "at least one input channel"),
    "no taps": ({"weight": WEIGHT[:, :, :0]}, "one tap"),
    "no offset": ({"offset": None}, "offset must be a tensor, got NoneType"),
    "array input": ({"input": INPUT.numpy()}, "input must be a tensor, got ndarray"),
    "float stride": ({"stride": 1.0}, "stride must hold integers, got 1.0"),
    "three strides": ({"stride": (1, 1, 1)}, "stride must be an integer or \\(height, width\\)"),
    "unknown padding": ({"padding": "full"}, "padding must be 'same', 'valid' or integers"),
    "strided same": ({"padding": "same", "stride": 2}, "padding='same' needs stride 1"),
}


def assert_refused(way, changes, message):
    way(**GOOD)  # A good call that is remembered must not vouch for a bad one.
    before = deform_compat.stats()
    with pytest.raises(RuntimeError, match=message):
        way(**{**GOOD, **changes})
    assert deform_compat.stats() == before
    assert_same_bits(CALL.tensors, random_conv().tensors)


@each_way
@pytest.mark.parametrize(("changes", "message"), BAD.values(), ids=BAD)
def test_bad_calls(way, backend, changes, message):
    assert_refused(way, changes, message)
    with torch.inference_mode():  # This mode skips the autograd keys.
        assert_refused(way, changes, message)


@each_swapped_way
@pytest.mark.parametrize(
    ("changes", "message"), BAD_FOR_THE_FUNCTION.values(), ids=BAD_FOR_THE_FUNCTION
)
def test_bad_arguments(way, backend, changes, message):
    assert_refused(way, changes, message)


def test_the_operator_checks_its_groups_against_the_shapes(backend):
    arguments = torchvision_op.arguments_of(CALL._replace(groups=2))
    with pytest.raises(RuntimeError, match=r"are \(2, 1\), but the shapes .* imply \(1, 1\)"):
        torch.ops.torchvision.deform_conv2d(*arguments)
    with pytest.raises(RuntimeError, match="input must have 4 dimensions"):
        operator(INPUT[0], OFFSET[0], WEIGHT, padding=1)


@pytest.mark.parametrize(
    ("grad", "message"),
    [(random_grad(CALL)[:1], "grad has shape"), (random_grad(CALL).double(), "grad is float64")],
)
def test_the_backward_operator_checks_its_gradient(backend, grad, message):
    with pytest.raises(RuntimeError, match=message):
        torch.ops.torchvision._deform_conv2d_backward(grad, *torchvision_op.arguments_of(CALL))


def test_what_kills_torchvision_leaves_the_patched_process_alive():
    """One process takes each fault patched, and then dies of one unpatched."""
    result = run_code(
        """
        import math, torch, deform_compat
        from torchvision.ops import deform_conv2d
        from deform_compat.operators.conv.samples import random_conv
        call = random_conv()
        input, offset, weight = call.input, call.offset, call.weight
        deform_compat.patch()
        print(deform_conv2d(input, offset * math.nan, weight, padding=1).isnan().all().item())
        for image, stride in [(input, 0), (input[:, :0], 1)]:
            try:
                deform_conv2d(image, offset, weight, stride=stride, padding=1)
            except RuntimeError:
                print("refused", flush=True)
        deform_compat.unpatch()
        deform_conv2d(input, offset, weight, stride=0, padding=1)
        """,
        check=False,
    )
    assert result.stdout.split() == ["True", "refused", "refused"], result.stderr
    assert result.returncode != 0


def test_the_function_is_safe_unpatched_too():
    call = CALL._replace(offset=OFFSET * math.nan)
    assert run(call).isnan().all()
    batched = torch.vmap(lambda offset: run(call._replace(offset=offset)))
    assert batched(call.offset[None]).isnan().all()
