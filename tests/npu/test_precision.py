"""Our checks allow for just the rounding that torch_npu's settings ask for, on stand-ins."""

import enum
import sys
from types import SimpleNamespace

import pytest
import torch

import deform_compat
from deform_compat.npu import precision
from deform_compat.operators.aggregate import AGGREGATE
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.conv import CONV, CONV1D, CONV3D
from tests.support.calls import ran_on, run, run_with_gradients
from tests.support.stand_ins import mps_faults

pytestmark = [
    pytest.mark.stand_in("npu"),
    pytest.mark.usefixtures("_fresh_probes"),
    pytest.mark.filterwarnings("error:deform_compat"),
]

ASCEND_910A = 102
ASCEND_910B4 = 224


class MathType(enum.IntEnum):
    KEEP_DTYPE = 0
    ALLOW_FP32_DOWN_PRECISION = 1
    USE_FP16 = 2
    USE_HF32 = 3
    USE_FP32_ADD = 4


@pytest.fixture
def configure(monkeypatch):
    def configure(math_type=None, hf32=False, mode=None, soc=ASCEND_910B4, jit=False):
        answers = {
            "matmul": SimpleNamespace(allow_hf32=hf32, cube_math_type=math_type),
            "conv": SimpleNamespace(allow_hf32=False),
            "utils": SimpleNamespace(get_soc_version=lambda: soc),
            "is_jit_compile_false": lambda: not jit,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.npu, name, answer, raising=False)
        extension = SimpleNamespace(_npu_getOption={"ACL_PRECISION_MODE": mode}.get)
        monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(_C=extension))

    return configure


@pytest.fixture
def _products_in_float16(monkeypatch):
    compute = mps_faults.compute

    def rounding(name, operator, args, kwargs):
        if name in ("mm", "bmm", "addmm", "baddbmm"):
            *sums, left, right = args
            args = (*sums, left.half().float(), right.half().float())
        return compute(name, operator, args, kwargs)

    monkeypatch.setattr(mps_faults, "compute", rounding)


@pytest.mark.parametrize(
    ("settings", "matmul", "convolution"),
    [
        ({}, False, False),
        ({"hf32": True}, True, False),
        ({"math_type": MathType.ALLOW_FP32_DOWN_PRECISION}, True, False),
        ({"math_type": MathType.USE_FP16}, True, False),
        ({"math_type": MathType.USE_HF32}, True, False),
        ({"math_type": MathType.KEEP_DTYPE, "hf32": True}, False, False),
        ({"math_type": MathType.USE_FP32_ADD, "hf32": True}, False, False),
        ({"math_type": MathType.KEEP_DTYPE, "hf32": True, "jit": True}, True, False),
        ({"mode": b"allow_fp32_to_fp16"}, True, True),
        ({"mode": b"allow_fp32_to_fp16", "math_type": MathType.KEEP_DTYPE}, False, True),
        ({"soc": ASCEND_910A}, True, True),
        ({"soc": ASCEND_910A, "mode": b"must_keep_origin_dtype"}, False, False),
    ],
)
def test_the_settings_combine_as_in_op_plugin(configure, settings, matmul, convolution):
    configure(**settings)
    assert (precision.reduces_matmul(), precision.reduces_convolution()) == (matmul, convolution)


@pytest.mark.usefixtures("_products_in_float16")
@pytest.mark.parametrize(
    "operator",
    [CONV, CONV1D, CONV3D, AGGREGATE, ATTENTION],
    ids=lambda operator: operator.short_name,
)
def test_cube_math_type_raises_no_false_alarm(configure, operator):
    configure(MathType.USE_FP16)
    deform_compat.patch(backend="portable", verify=True)
    with ran_on("portable"):
        run_with_gradients(operator.sample(device="npu"))


@pytest.mark.usefixtures("_products_in_float16")
def test_the_same_rounding_is_a_fault_where_it_was_switched_off(configure):
    configure(MathType.KEEP_DTYPE, hf32=True)
    deform_compat.patch(backend="portable", verify=True)
    with pytest.raises(AssertionError, match="portable back end gives wrong results"):
        run(CONV.sample(device="npu"))
