"""Plants one fault at a time in a copy of the product's source, and sees a parity check fail.

The probe is off, since it would find most of these first.
"""

import importlib
import importlib.util
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import deform_compat
from deform_compat.cuda import launch, layout
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.attention.samples import random_attention
from deform_compat.operators.conv.samples import random_conv
from tests.cuda.on_emulator import ON_EMULATOR
from tests.cuda.support import misaligned
from tests.support.calls import assert_matches_reference

pytestmark = [*ON_EMULATOR, pytest.mark.usefixtures("_no_probe")]
RANDOM_CALLS = {"conv": random_conv, "aggregate": random_aggregate, "attention": random_attention}


@pytest.fixture(autouse=True)
def _forced():
    deform_compat.patch(backend="triton")


@pytest.fixture
def plant(monkeypatch, tmp_path):
    def replace(module, function, right, wrong):
        """The first place in the function that reads ``right`` comes to read ``wrong``."""
        above, header, below = Path(module.__file__).read_text().partition(f"def {function}(")
        assert right in below.partition("\n\n\n")[0]
        copy = tmp_path / "faulty.py"  # Triton reads a kernel's source from its file.
        copy.write_text(above + header + below.replace(right, wrong, 1))
        specification = importlib.util.spec_from_file_location("faulty", copy)
        faulty = importlib.util.module_from_spec(specification)
        specification.loader.exec_module(faulty)
        monkeypatch.setattr(module, function, getattr(faulty, function))

    return replace


class Fault(NamedTuple):
    right: str
    wrong: str
    noticed_as: str


KERNEL_FAULTS = {
    "conv_forward": Fault("tap_number < tiling.taps", "tap_number < tiling.taps - 1", "output is"),
    "conv_backward": Fault("scale_x=1.0", "scale_x=1.001", "offset"),
    "conv_weight_gradient": Fault("= tl.program_id(1)", "= tl.program_id(1) | 1", "weight"),
    "aggregate_forward": Fault("total, exists)", "total)", "out of range"),
    "aggregate_backward": Fault("scale_y=scale.value", "scale_y=-scale.value", "offset"),
    "attention_forward": Fault("point = tl.full((), 0,", "point = tl.full((), 1,", "output is"),
    "attention_backward": Fault("scale_x=level.width", "scale_x=level.height", "locations"),
}


@pytest.mark.parametrize("kernel", KERNEL_FAULTS)
def test_a_fault_in_a_kernel(plant, kernel):
    fault = KERNEL_FAULTS[kernel]
    operator = kernel.partition("_")[0]
    plant(
        importlib.import_module(f"deform_compat.cuda.kernels.{operator}"),
        kernel,
        fault.right,
        fault.wrong,
    )
    with pytest.raises((AssertionError, RuntimeError), match=fault.noticed_as):
        assert_matches_reference(RANDOM_CALLS[operator](), "triton")


@pytest.mark.parametrize(
    ("kernel", "noticed_as"), [("copy_from_planes", "output is"), ("copy_to_planes", "input")]
)
def test_a_fault_in_a_copy(plant, kernel, noticed_as):
    kernels = importlib.import_module("deform_compat.cuda.kernels.layout")
    plant(kernels, kernel, "planes + in_planes", "planes + in_channels_last")
    layout._copy_launch.cache_clear()  # It holds the kernel.
    try:
        with pytest.raises(AssertionError, match=noticed_as):
            assert_matches_reference(random_conv(), "triton")
    finally:
        layout._copy_launch.cache_clear()


# Each pair of calls differs in just one part of the key by which launch.py remembers a kernel.
PAIRS = {
    ", *dtypes": lambda: (random_attention(dtype=torch.float16), random_attention()),
    " launch.constants,": lambda: (random_attention(), random_attention(points=(3, 6, 3))),
    " launch.tiling,": lambda: (random_attention(), random_attention(heads=3)),
}


@pytest.mark.parametrize("part", PAIRS, ids=["dtypes", "constants", "tiling"])
def test_a_part_missing_from_the_launch_key(plant, part):
    first, second = PAIRS[part]()
    assert_matches_reference(first, "triton")
    assert_matches_reference(second, "triton")
    plant(launch, "_start_compiled", part, "")
    assert_matches_reference(first, "triton")
    with pytest.raises((AssertionError, RuntimeError), match=r"is off|out of range"):
        assert_matches_reference(second, "triton")


def test_a_misaligned_tensor_that_is_not_copied(monkeypatch):
    """The remembered kernel loads vectors, since its first tensors were aligned."""
    call = random_attention()
    assert_matches_reference(call, "triton")
    monkeypatch.setattr(layout, "_VECTOR_BYTES", 1)
    with pytest.raises(RuntimeError, match="a misaligned address"):
        assert_matches_reference(call._replace(value=misaligned(call.value)), "triton")
