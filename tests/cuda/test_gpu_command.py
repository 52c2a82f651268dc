"""benchmarks/gpu.py, rehearsed on Triton's interpreter."""

import json

import pytest

from benchmarks import gpu
from tests.cuda.support import needs_triton
from tests.support.processes import run_python

REHEARSAL = ("benchmarks/gpu.py", "--device", "cpu", "--tiny")
# A stand-in for the peer, whose attention ends the process and whose others do not import.
FAULTY_PEER = "import os\n\ndef msda(*_):\n    os._exit(11)\n"


def rehearse(tmp_path, *options):
    variables = {"TRITON_INTERPRET": "1", "PYTHONPATH": str(tmp_path)}
    saved = tmp_path / "rows.jsonl"
    result = run_python(*REHEARSAL, "--save", saved, *options, env=variables, check=False)
    records = [json.loads(line) for line in saved.read_text().splitlines()]
    return result, {record["row"]: record for record in records}


@needs_triton
@pytest.mark.slow
def test_a_crash_costs_only_its_own_row(tmp_path):
    (tmp_path / "deformops").mkdir()
    (tmp_path / "deformops/registry.py").write_text(FAULTY_PEER)
    crashes = "attention/deformable-detr-encoder/float16"
    follows = "conv/fairmot-64/float16"
    result, rows = rehearse(tmp_path, "--only", crashes, follows)
    assert (result.returncode, list(rows)) == (1, [crashes, follows])
    assert rows[crashes]["error"] == "ended with status 11"
    assert {"triton", "conv2d", "torchvision"} == set(rows[follows]["milliseconds"]["forward"])
    assert "deformops" in rows[follows]["left_out"]
    assert "times the speed of torchvision (1 layers)" in result.stdout
    assert rows[follows]["hardware"] in result.stdout


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--only", "56x56/float16", "tests"], "the speed of grid_sample"),
        (["--sweep", "--only", "56x56"], "gather warps 2 forward: "),
    ],
)
def test_the_tests_and_the_sweep(tmp_path, options, said):
    result, _ = rehearse(tmp_path, *options)
    assert result.returncode == 0
    assert said in result.stdout


def test_each_operator_is_timed_before_the_tests_and_the_rest():
    rows = gpu.planned_rows(sweep=False, only=[""])
    assert {row.partition("/")[0] for row in rows[:3]} == {"conv", "aggregate", "attention"}
    assert rows.index("tests") == 6


def test_it_fails_without_a_gpu():
    hidden = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    result = run_python("benchmarks/gpu.py", env=hidden, check=False)
    assert result.returncode == 1
    assert "cannot run on cuda" in result.stderr
