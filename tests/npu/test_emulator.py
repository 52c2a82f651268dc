"""The emulator itself, against Huawei's recorded numbers and documented rules."""

import math

import pytest
import torch

from tests.npu import recorded
from tests.npu.emulator import BACKWARD, FORWARD, GENERATIONS

pytestmark = pytest.mark.stand_in("npu")
each_generation = pytest.mark.parametrize("chip", GENERATIONS, indirect=True)


def launch(dtype=torch.float32, offset_dtype=None, shift=0.5, **changes):
    arguments = {
        "input": torch.ones(1, 8, 4, 4, dtype=dtype, device="npu"),
        "weight": torch.ones(8, 8, 3, 3, dtype=dtype, device="npu"),
        "offset": torch.full((1, 27, 4, 4), shift, dtype=offset_dtype or dtype, device="npu"),
        "bias": None,
        "kernel_size": [3, 3],
        "stride": [1, 1, 1, 1],
        "padding": [1, 1, 1, 1],
    }
    return torch.ops.npu.npu_deformable_conv2d(**{**arguments, **changes})


@each_generation
def test_it_reproduces_huaweis_recorded_numbers(chip):
    recorded.assert_operators_match()
    assert chip.launches == [FORWARD, BACKWARD]


@each_generation
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_each_generation_has_its_dtype_rule(chip, dtype):
    if chip.generation == "910":
        assert {t.dtype for t in (*launch(dtype), *launch(dtype, torch.float32))} == {torch.float32}
    else:
        assert {t.dtype for t in launch(dtype)} == {dtype}
        with pytest.raises(RuntimeError, match="mixed dtypes"):
            launch(dtype, torch.float32)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"dtype": torch.float64}, "the dtype"),
        ({"modulated": False}, "modulated=False"),
        ({"stride": [1, 1]}, "lists that are not of 4"),
        ({"stride": [2, 2, 1, 1]}, "steps along batch or channels"),
        ({"padding": [0, 0, 1, 1]}, "the offset's shape"),
        ({"groups": 2}, "the weight's shape"),
        ({"bias": torch.ones(8)}, "a CPU tensor"),
        ({"shift": math.nan}, "an offset that is no address"),
        ({"shift": 2.0**31}, "an offset that is no address"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_is_strict(chip, changes, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        launch(**changes)
