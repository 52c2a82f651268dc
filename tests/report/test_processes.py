import json
import multiprocessing
import re

import pytest
import torch

from tests.report.reports import reports, rows, run, run_named, seconds
from tests.support.processes import run_code, run_python, slow

OPERATORS = ("conv 3x3", "aggregate 3x3", "attention")


@pytest.fixture(scope="module")
def trained():
    """On a console that has nothing but ASCII, and with verify's extra runs to leave out."""
    result = run_named("every_operator", PYTHONIOENCODING="ascii")
    return reports(result.stderr)[""], json.loads(result.stdout)


@pytest.mark.parametrize(("calls", "operator"), list(enumerate(OPERATORS, 2)))
def test_each_operator_has_its_row(trained, calls, operator):
    (row,) = [r for r in rows(trained[0]) if (r["operator"], r["dtype"]) == (operator, "float32")]
    assert row["calls"] == str(calls)
    assert row["backend"] in trained[1]
    assert re.fullmatch(r"2(x\d+)+ -> 2(x\d+)+", row["shapes"])
    assert min(seconds(row["forward"]), seconds(row["backward"])) > 0


def test_the_slowest_come_first_and_add_up_to_the_total(trained):
    report, stats = trained
    times = [seconds(row["forward"]) + seconds(row["backward"]) for row in rows(report)]
    assert all(earlier > later - 3e-4 for earlier, later in zip(times, times[1:]))
    calls, total, share, program = re.match(
        r"(\d+) .* took (.*), (.*)% of (.*) since", report
    ).groups()
    assert int(calls) == sum(stats.values()) == 10
    assert seconds(total) == pytest.approx(sum(times), rel=0.01, abs=1e-3)
    assert float(share) == pytest.approx(100 * seconds(total) / seconds(program), rel=0.02, abs=0.1)


def test_it_says_who_declined_and_what_fast_would_do(trained):
    report, _ = trained
    assert re.search(r"native declined conv in bfloat16: .*bfloat16", report)
    assert re.findall(r"`fast` is off. It would move (.*) from", report) == ["conv in float32"]
    assert report.isascii()
    assert "\\" not in report


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.6", reason="torch.compile is too young")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_graphs_count_when_they_run(backend):
    found = rows(reports(run_named("compiled", backend).stderr)[""])
    assert sorted((row["operator"], row["calls"]) for row in found) == [
        (operator, "3") for operator in sorted(OPERATORS)
    ]
    assert all(seconds(row["backward"]) for row in found)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.6", reason="torch.func cannot be traced")
def test_transforms_tracers_and_modes():
    found = rows(reports(run_named("transformed").stderr)[""])
    assert sorted((r["operator"], r["calls"], r["backward"] != "-") for r in found) == [
        ("aggregate 3x3", "1", True),
        *[("conv 3x3", "1", False)] * 2,
    ]


@pytest.mark.slow
def test_as_an_argument_it_covers_the_calls_made_while_it_is_on():
    report = reports(run_named("blocks", words="").stderr)[""]
    found = {row["shapes"].partition(" ")[0]: row["backend"] for row in rows(report)}
    assert found.pop("1x2x7x9") in ("cpu", "portable")
    assert found == {"1x2x4x9": "native", "1x2x5x9": "portable"}


@pytest.mark.parametrize("method", ["fork", slow("spawn"), slow("forkserver")])
def test_a_busy_worker_reports_its_own_calls_and_an_idle_one_nothing(method):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this platform has no {method}")
    found = reports(run_named("loader", method, RANK="3").stderr)
    assert {label: [(r["shapes"], r["calls"]) for r in rows(t)] for label, t in found.items()} == {
        "rank 3": [("1x2x7x9 -> 1x3x7x9", "1")],
        "rank 3, DataLoader worker 1": [("1x2x5x9 -> 1x3x5x9", "2")],
    }


@pytest.mark.slow
@pytest.mark.skipif(not torch.distributed.is_available(), reason="no torch.distributed")
def test_ranks_are_labelled_and_their_launcher_is_silent(tmp_path):
    rendezvous = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    launcher = ("-m", "torch.distributed.run", *rendezvous, "--nproc-per-node=2")
    found = reports(run(*launcher, "-m", "tests.report.programs", "ranks").stderr)
    assert sorted(found) == ["rank 0", "rank 1"]
    assert found["rank 0"].startswith("no deformable call")
    assert found["rank 1"].startswith("1 deformable call took")
    assert list(reports(run_named("grouped", tmp_path / "store").stderr)) == ["rank 0"]


def test_if_nothing_arrived_it_says_what_to_try():
    code = "import torch\ndef ms_deform_attn_core_pytorch(): ..."
    report = reports(run("-c", code, words="report,extensions").stderr)[""]
    assert report.startswith("no deformable call reached the patch.")
    assert "Try `extensions`" not in report
    assert "Try `fast`" in report
    assert "__main__.ms_deform_attn_core_pytorch: left: `fast` is off" in report


@pytest.mark.parametrize("code", ["pass", "import importlib.metadata"])  # the second one wakes it
def test_a_process_without_torch_prints_nothing(code):
    assert not run("-c", f"{code}; import sys; assert 'torch' not in sys.modules").stderr


@pytest.mark.slow
def test_a_closed_stderr_does_not_fail_the_program():
    assert not run_named("without_stderr").stderr


@pytest.mark.slow
def test_it_is_a_word_of_the_run_command():
    command = ("-m", "deform_compat", "run", "--settings", "report")
    result = run_python(*command, "-m", "tests.report.programs", "ranks", env={"RANK": "1"})
    assert list(reports(result.stderr)) == ["rank 1"]


@pytest.mark.parametrize(("words", "on"), [("fast,report", True), ("fast", False)])
def test_it_is_a_word_of_a_version_1_marker_and_loads_nothing_when_off(tmp_path, words, on):
    (tmp_path / "marker").write_text(f"version = 1\nsettings = {words}\n")
    code = """
        import sys
        from deform_compat import dormant
        dormant.start("marker")
        dormant.wake()
        from deform_compat.settings import state
        print(state.settings.fast, state.reporting, "deform_compat.report" in sys.modules)
    """
    assert run_code(code, cwd=tmp_path).stdout.split() == ["True", str(on), str(on)]
