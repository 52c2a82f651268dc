"""What the command reports. No test looks at how long anything took."""

import json

import pytest
import torch

from deform_compat.cli.benchmarking import layers, timing
from deform_compat.cli.benchmarking.contenders import contenders, task_of
from deform_compat.cli.main import main
from deform_compat.cpu.conv import BACKEND
from deform_compat.operators.aggregate import AGGREGATE


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(timing, "_SECONDS_PER_TURN", 0)
    monkeypatch.setattr(timing, "_PAUSE", 0)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--offset-groups 2 --out-channels 4", ["conv2d", "stock", "cpu", "portable"]),
        ("--channels-last", ["conv2d", "stock", "cpu", "portable"]),
        ("--dtype bfloat16 --kernel 2", ["conv2d", "cpu", "portable"]),
        ("--operator aggregate --groups 2", ["grid_sample", "cpu", "portable"]),
    ],
)
def test_json_has_a_row_for_each_contender_and_pass(capsys, options, expected):
    assert main(f"bench --device cpu --shape 1x8x6x7 --batch 2 --json {options}".split()) == 0
    out, err = capsys.readouterr()
    report = json.loads(out)
    assert [(row["pass"], row["contender"]) for row in report["rows"]] == [
        (direction, name) for direction in ("forward", "forward+backward") for name in expected
    ]
    assert report["layers"][0]["batch"] == 2
    assert report["geometric_means"]["forward"][expected[0]] == 1
    assert "1x8x6x7" in err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--shape 1x8x6x7 --groups 3", "--groups must divide the 8 channels"),
        ("--shape 1x8x6x7 --groups 2 --out-channels 3", "the 3 output channels"),
        ("--operator attention --channels-last", "--channels-last is for conv"),
        ("--kernel 5", "--kernel needs --shape"),
        ("--device cuda:99", "cannot use cuda:99"),
        ("--device meta", "cannot use meta"),
    ],
)
def test_bad_options_get_a_clear_error(capsys, options, message):
    assert main(["bench", *options.split()]) == 2
    assert message in capsys.readouterr().err


def test_channels_last_reaches_the_kernel(monkeypatch):
    seen, forward = set(), BACKEND.forward

    def noting(call):
        seen.update(t.stride(1) for t in (call.input, call.offset, call.weight, call.mask))
        return forward(call)

    monkeypatch.setattr(BACKEND, "forward", noting)
    assert main(["bench", "--device=cpu", "--shape=1x8x6x7", "--channels-last"]) == 0
    assert seen == {1}


def test_the_grid_sample_baseline_computes_the_same_aggregation():
    call = AGGREGATE.sample(**layers.aggregate(2, 8, 5, 6, groups=2), dtype=torch.float64)
    found = contenders(call, backward=False)
    baseline = task_of(found["grid_sample"], False)().reshape(2, 8, 5, 6).permute(0, 2, 3, 1)
    torch.testing.assert_close(baseline, task_of(found["cpu"], False)())
