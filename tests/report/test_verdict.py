"""Settings from outside the program, and the ways in which a process or a test run fails."""

import os
import re
import textwrap

import pytest

import deform_compat
from deform_compat.settings import marker, state
from deform_compat.settings.words import as_text
from tests.support.processes import ROOT, run_python, slow

CALL = """
import torch, deform_compat
from deform_compat.operators.conv import CONV

def run(call):
    deform_compat.deform_conv2d(*call[:4], padding=1, mask=call.mask)

def call(*_):
    run(CONV.sample())

def swallow(fault):
    import pytest
    from tests.support.faults import FAULTS
    from tests.support.calls import as_leaves
    with pytest.MonkeyPatch.context() as patch:
        FAULTS[fault](patch, CONV, "cpu")
        try:
            run(as_leaves(CONV.sample()))
        except:
            pass
"""


@pytest.mark.parametrize(
    ("variable", "stored", "given", "expected"),
    [
        ("fast,verify", None, {}, "fast,verify"),
        ("fast,backend=cpu", None, {"fast": False, "extensions": True}, "extensions,backend=cpu"),
        ("backend=cpu", None, {"backend": None}, "1"),
        ("", "fast", {}, "fast"),
        ("extensions", "fast", {}, "extensions"),
        ("0", "fast", {}, "1"),
    ],
)
def test_what_the_program_does_not_give_comes_from_outside(
    monkeypatch, tmp_path, variable, stored, given, expected
):
    monkeypatch.setenv("DEFORM_COMPAT", variable)
    monkeypatch.setattr(marker, "find", lambda: str(tmp_path / "marker"))
    if stored:
        marker.write(marker.find(), stored)
    with deform_compat.patched(**given):
        assert as_text(state.settings) == expected
    deform_compat.patch(**given)
    assert as_text(state.settings) == expected


def script(tmp_path, words, body, *launcher):
    (tmp_path / "helpers.py").write_text(CALL)
    (tmp_path / "script.py").write_text("import deform_compat.auto\n" + textwrap.dedent(body))
    variables = {"DEFORM_COMPAT": words, "TMPDIR": str(tmp_path)}
    result = run_python(*launcher, "script.py", cwd=tmp_path, env=variables, check=False)
    assert not list(tmp_path.glob("deform_compat-*"))
    return result


@pytest.mark.parametrize(
    "fault", ["no mask gradient", slow("swapped axes"), slow("an error of 1%")]
)
def test_a_swallowed_mismatch_is_logged_and_fails_the_process(tmp_path, fault):
    body = f"""
        import atexit
        atexit.register(print, "handlers run")
        from helpers import *
        deform_compat.patch()
        unclosed = open("result", "w")
        unclosed.write("kept")
        swallow({fault!r})
    """
    result = script(tmp_path, "fast,verify", body)
    assert (result.returncode, result.stdout) == (1, "handlers run\n")
    assert result.stderr.count("verify=True: the cpu back end gives wrong results") == 2
    assert (tmp_path / "result").read_text() == "kept"


def test_strict_fails_a_process_that_never_reaches_us(tmp_path):
    result = script(tmp_path, "strict", "import torch\ndef ms_deform_attn_core_pytorch(): ...")
    assert result.returncode == 1
    assert "ms_deform_attn_core_pytorch: left: `fast` is off" in result.stderr


WORKERS = """
from helpers import *
if __name__ == "__main__":
    options = dict(num_workers=2, multiprocessing_context={!r}, collate_fn={})
    list(torch.utils.data.DataLoader([0], **options))
"""


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("import importlib.metadata", 0),
        (WORKERS.format("fork", "call"), 0),
        slow(WORKERS.format("spawn", "call"), 0),
        slow(WORKERS.format("fork", "len"), 1),
        slow(WORKERS.format("spawn", "len") + "    call()", 0),
    ],
    ids=["no torch", "in a forked worker", "in a spawned one", "nowhere", "in the parent"],
)
def test_strict_counts_a_process_with_its_workers(tmp_path, body, status):
    result = script(tmp_path, "strict", body)
    assert (result.returncode, result.stderr.count("strict is on")) == (status, status)


@pytest.mark.slow
@pytest.mark.parametrize(("body", "status"), [("call()", 0), ("", 1)])
def test_strict_under_torchrun(tmp_path, body, status):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=1"]
    result = script(tmp_path, "strict", f"from helpers import *\n{body}", *launcher)
    assert (result.returncode, result.stderr.count("strict is on")) == (status, status)


TESTS = """
def test_calls():
    from helpers import call, deform_compat
    deform_compat.patch()
    call()

def test_swallows():
    from helpers import swallow
    swallow("an error of 1%")

def test_has_no_torch():
    import sys
    assert not [name for name in sys.modules if name == "torch" or ".patching" in name]

def test_nothing():
    import torch, deform_compat
    deform_compat.unpatch()  # as fixtures do, which must not call off the option's strict
"""


def run_pytest(tmp_path, *options):
    (tmp_path / "helpers.py").write_text(CALL)
    (tmp_path / "test_it.py").write_text(TESTS)
    plugins = ["-p", "deform_compat.pytest_plugin", "-p", "xdist.plugin"]
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(tmp_path)])
    return run_python("-m", "pytest", *plugins, *options, cwd=tmp_path, env=variables, check=False)


@pytest.mark.parametrize("workers", ["0", slow("2")])
def test_pytest_fails_the_test_that_swallows_and_prints_the_routes(tmp_path, workers):
    words = "--deform-compat=fast,verify,strict"
    result = run_pytest(tmp_path, words, "-n", workers, "-k", "not no_torch")
    assert (result.returncode, re.findall(r"FAILED \S+::(\w+)", result.stdout)) == (
        1,
        ["test_swallows"],
    )
    assert "deformable calls: 2 on cpu" in result.stdout
    assert "strict is on" not in result.stdout + result.stderr
    assert "the process fails" not in result.stderr


@pytest.mark.parametrize(
    ("chosen", "status"), [("test_nothing", 1), slow("test_nothing or test_calls", 0)]
)
def test_strict_under_xdist_judges_the_whole_run(tmp_path, chosen, status):
    result = run_pytest(tmp_path, "--deform-compat=strict", "-n", "2", "-k", chosen)
    assert (result.returncode, result.stdout.count("strict is on")) == (status, status)


def test_the_plugin_costs_nothing_unless_asked_and_refuses_a_wrong_word(tmp_path):
    result = run_pytest(tmp_path, "-k", "no_torch")
    assert (result.returncode, "deformable calls" in result.stdout) == (0, False)
    result = run_pytest(tmp_path, "--deform-compat=fats")
    assert (result.returncode, "unknown word 'fats'" in result.stderr) == (4, True)


def test_strict_gives_no_advice_for_a_run_that_could_not_collect_its_tests(tmp_path):
    (tmp_path / "test_broken.py").write_text("import a_missing_package")
    result = run_pytest(tmp_path, "--deform-compat=strict")
    assert (result.returncode, "the run ended early" in result.stdout) == (2, True)
    assert "Try `" not in result.stdout
