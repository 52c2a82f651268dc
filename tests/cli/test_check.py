"""``deform-compat check``."""

import json
import sys

import pytest
import torch

import deform_compat
from deform_compat.checking.probe import FailedProbe
from deform_compat.cli import check_rows
from deform_compat.cli.main import main
from deform_compat.core.device import device_named
from deform_compat.core.present_devices import load_plugin
from deform_compat.dispatch.functions import FUNCTIONS
from deform_compat.dispatch.routing import load_backend
from deform_compat.operators.conv import CONV
from tests.patching.broken_torchvision import without_library
from tests.support.faults import plant
from tests.support.processes import run_python, slow


@pytest.fixture
def check(monkeypatch, capsys):
    """Runs it on few cases, and gives the exit status, the document and the progress."""
    monkeypatch.setattr(check_rows, "FLOAT_DTYPES", (torch.float32,))
    own = {f: one for f, one in FUNCTIONS.items() if one.runs_on is None}
    monkeypatch.setattr(check_rows, "FUNCTIONS", own)  # the others fail with the convolution
    for operator in own.values():
        monkeypatch.setattr(operator, "cases", {"wide image": operator.cases["wide image"]})

    def run(device="cpu"):
        status = main(["check", "--json", "--device", device])
        out, err = capsys.readouterr()
        return status, json.loads(out), err

    return run


def rows(report, status):
    return [(r["operator"], r["backend"]) for r in report["rows"] if r["status"] == status]


def test_it_passes_with_one_document_and_progress_apart(check):
    status, report, progress = check()
    assert (status, report["ok"]) == (0, True)
    assert {("deform_conv2d", "native"), ("deform_aggregate", "portable")} <= set(
        rows(report, "ok")
    )
    assert len(report["rows"][0]["errors"]["wide image"]) == 6
    assert "PASSED" in progress


@pytest.mark.parametrize(
    ("operator", "result"),
    [
        ("deform_conv2d", "output"),
        ("deform_aggregate", 1),
        slow("deform_conv2d", 1),
        slow("deform_aggregate", "output"),
    ],
)
def test_it_fails_on_a_wrong_back_end(check, monkeypatch, operator, result):
    plant(monkeypatch, operator, "portable", result)
    status, report, progress = check()
    assert (status, rows(report, "failed")) == (1, [(operator, "portable")])
    assert f"{'output' if result == 'output' else 'grad_offset'} is off by 0.05" in progress


def test_a_kernel_that_raises_fails_its_row_only(check, monkeypatch):
    plant(monkeypatch, "deform_conv2d", "native", "output", lambda output: 1 / 0)
    status, report, progress = check()
    assert (status, rows(report, "failed")) == (1, [("deform_conv2d", "native")])
    assert "ZeroDivisionError" in progress


def test_a_failed_probe_is_a_failure_and_the_back_end_still_runs(check, monkeypatch):
    backend = load_backend(CONV, "portable")
    monkeypatch.setattr(backend, "reasons", lambda call: [FailedProbe("all is wrong")])
    status, report, _ = check()
    (row,) = (row for row in report["rows"] if row["status"] == "failed")
    assert (status, row["backend"]) == (1, "portable")
    assert row["errors"]


def test_a_back_end_without_a_backward_has_its_outputs_checked(check, monkeypatch):
    backend = load_backend(CONV, "native")
    monkeypatch.setattr(backend, "reasons", lambda call: ["no backward"] * call.training)
    status, report, progress = check()
    assert (status, list(report["rows"][0]["errors"]["wide image"])) == (0, ["output"])
    assert "outputs only: no backward" in progress


def test_native_declines_float16_and_says_why(check, monkeypatch):
    monkeypatch.setattr(check_rows, "FLOAT_DTYPES", (torch.float16,))
    status, report, progress = check()
    assert (status, rows(report, "declined")) == (0, [("deform_conv2d", "native")])
    assert "float16 coordinates are inaccurate" in progress


@pytest.mark.parametrize("device", ["cuda:99", "meta", "toaster"])
def test_an_absent_device_fails(check, device):
    status, report, _ = check(device)
    assert (status, report["rows"]) == (1, [])
    assert f"device {device!r} is absent" in report["errors"][0]


def test_a_devices_plug_in_is_loaded_only_when_the_device_is_named(check, tmp_path, monkeypatch):
    (tmp_path / "torchvulkan.py").write_text("raise OSError('no Vulkan driver')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torchvulkan", raising=False)
    assert load_plugin(device_named("vulkan")) is None
    status, report, _ = check("vulkan")
    assert status == 1
    assert "no Vulkan driver" in report["errors"][0]


def test_it_finds_a_back_end_that_misreads_strides(check, monkeypatch):
    monkeypatch.setattr(check_rows, "FUNCTIONS", {deform_compat.deform_conv2d: CONV})
    monkeypatch.setattr(check_rows, "candidates", lambda *_: ["portable"])
    monkeypatch.setattr(CONV, "typical", {})
    backend = load_backend(CONV, "portable")
    forward = backend.forward
    monkeypatch.setattr(backend, "forward", lambda call: forward(call) + (call.input.stride(3) > 1))
    status, report, _ = check()
    failures = [text for row in report["rows"] for text in row["failures"]]
    assert status == 1
    assert {text.partition(":")[0] for text in failures} == {"strided tensors"}


@pytest.mark.slow
def test_every_case_passes_with_a_broken_torchvision(tmp_path):
    without_library(tmp_path)
    code = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n"
        "from deform_compat.cli import check_rows, main\n"
        "check_rows.FLOAT_DTYPES = check_rows.FLOAT_DTYPES[:1]\n"
        "sys.exit(main.main(['check', '--device', 'cpu']))"
    )
    lines = [" ".join(line.split()) for line in run_python("-c", code).stdout.splitlines()]
    assert any(line.startswith("deform_conv2d native float32 declined") for line in lines)
    assert any(line.startswith("deform_conv2d portable float32 ok 22 cases") for line in lines)
