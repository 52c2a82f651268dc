"""``info``, ``check`` and ``verify=True`` on the stand-in NPU."""

import json

import pytest
import torch

import deform_compat
from deform_compat.cli import check_rows
from deform_compat.cli.main import main
from deform_compat.operators.conv.samples import random_conv
from tests.npu.emulator import BACKWARD, FORWARD
from tests.support.calls import assert_matches_reference, run_with_gradients

pytestmark = [pytest.mark.stand_in("npu"), pytest.mark.usefixtures("_fresh_probes")]


@pytest.fixture
def check(monkeypatch, capsys):
    """Gives the exit status and the convolution's rows. One dtype is enough, and quicker."""
    monkeypatch.setattr(check_rows, "FLOAT_DTYPES", [torch.float32])

    def run_check():
        status = main(["check", "--device", "npu", "--json"])
        rows = json.loads(capsys.readouterr().out)["rows"]
        return status, {row["backend"]: row for row in rows if row["operator"] == "deform_conv2d"}

    return run_check


def test_info_shows_the_npus_routes(chip, capsys):
    assert main(["info"]) == 0
    routes = capsys.readouterr().out.partition("npu:0, deform_conv2d\n")[2]
    for line in ("float32: runs on npu", "float64: runs on portable", "has no float64 kernel"):
        assert line in routes


def test_check_passes_on_a_sound_chip(fused, check):
    status, rows = check()
    assert status == 0
    assert {name: row["status"] for name, row in rows.items()} == {
        "mx_driving": "ok",
        "npu": "ok",
        "portable": "ok",
    }


def test_check_names_the_faulty_feature(chip, check):
    chip.fault = lambda _, launch: launch._replace(dilation=[1] * 4)
    status, rows = check()
    assert (status, rows["portable"]["status"]) == (1, "ok")
    assert {failure.partition(":")[0] for failure in rows["npu"]["failures"]} == {"dilation"}


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("mx_driving", torch.float32), ("npu", torch.float32), ("npu", torch.bfloat16)],
    ids=str,
)
def test_verify_allows_for_hf32_and_the_edge_rule(fused, backend, dtype):
    deform_compat.patch(backend=backend, verify=True)
    call = random_conv(device="npu", in_channels=256, out_channels=64, spread=0.0, dtype=dtype)
    assert_matches_reference(call, backend)


@pytest.mark.parametrize(("where", "result"), [(FORWARD, "output"), (BACKWARD, "grad_input")])
def test_verify_finds_a_fault_that_is_too_large_for_a_probe(chip, where, result):
    def spoils_wide_images(operator, launch):
        spoilt = operator == where and launch.input.shape[3] > 16
        return launch._replace(weight=-launch.weight) if spoilt else launch

    chip.fault = spoils_wide_images
    deform_compat.patch(verify=True)
    assert_matches_reference(random_conv(device="npu"), "npu")
    with pytest.raises(AssertionError, match=f"(?s)npu back end gives wrong.*{result} is off"):
        run_with_gradients(random_conv(device="npu", size=(4, 20)))
