"""A failure in the stand-in device's process must not pass for success."""

import pytest

from tests.support.stand_ins import device
from tests.support.stand_ins.process import DeviceProcess

INNER_TESTS = """
import os, pytest, torch

@pytest.fixture
def failing_teardown():
    yield
    raise ValueError("left over")

def test_passes(): assert torch.ones(1, device="gadget").device.type == "gadget"
def test_fails(): assert 1 == 2
def test_skips(): pytest.skip("not today")
def test_teardown(failing_teardown): pass
def test_exits(): os._exit(3)
"""


@pytest.mark.skipif(bool(device.why_unavailable()), reason=str(device.why_unavailable()))
def test_every_outcome_comes_back(tmp_path):
    (tmp_path / "test_inner.py").write_text(INNER_TESTS)
    process = DeviceProcess("gadget", tmp_path, tmp_path)
    try:
        for name, outcome, explanation in [
            ("passes", "passed", ""),
            ("fails", "failed", "assert 1 == 2"),
            ("skips", "skipped", "not today"),
            ("teardown", "failed", "left over"),
            ("exits", "failed", "exit code 3"),
        ]:
            answer = process.run(f"test_inner.py::test_{name}")
            assert answer[0] == outcome
            assert explanation in answer[1]
    finally:
        process.stop()
