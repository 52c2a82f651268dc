"""A failure in the other process must not pass for success."""

import re

import pytest

from tests.support.processes import plugin, run_python
from tests.support.processes.server import Setup

INNER_TESTS = """
import os, pytest

pytestmark = pytest.mark.other_process(env={"WHERE": "there"}, prepare=os.umask, arguments=[0o77])

@pytest.fixture
def failing_teardown():
    yield
    raise ValueError("left over")

def test_passes(): assert os.environ["WHERE"] == "there"
def test_is_prepared(): assert os.name == "nt" or os.umask(0o77) == 0o77
def test_fails(): assert 1 == 2
def test_skips(): pytest.skip("not today")
def test_teardown(failing_teardown): pass

@pytest.mark.xfail(reason="a known fault")
def test_is_expected_to_fail(): assert False

@pytest.mark.unwanted
def test_is_not_chosen(): assert False

def test_exits(): os._exit(3)
"""


def test_every_outcome_comes_back(tmp_path):
    (tmp_path / "test_inner.py").write_text(INNER_TESTS)
    options = ["-v", "-rsx", "-m", "not unwanted", "-p", plugin.__name__]
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": None}
    result = run_python("-m", "pytest", *options, cwd=tmp_path, env=variables, check=False)
    assert dict(re.findall(r"::test_(\w+) ([A-Z]+)", result.stdout)) == {
        "passes": "PASSED",
        "is_prepared": "PASSED",
        "fails": "FAILED",
        "skips": "SKIPPED",
        "teardown": "FAILED",
        "is_expected_to_fail": "XFAIL",
        "exits": "FAILED",
    }
    for explanation in ("assert 1 == 2", "not today", "left over", "a known fault", "exit code 3"):
        assert explanation in result.stdout


@pytest.mark.parametrize(
    ("source", "timeout", "explanation"),
    [
        ("import a_missing_package", plugin.TIMEOUT, "No module named 'a_missing_package'"),
        ("import time; time.sleep(60)", 0.1, "of the 0.1 seconds that a test may take"),
    ],
    ids=["cannot collect", "hangs"],
)
def test_a_process_that_gives_no_answer_fails_the_test(
    tmp_path, monkeypatch, source, timeout, explanation
):
    monkeypatch.setattr(plugin, "TIMEOUT", timeout)
    file = tmp_path / "test_inner.py"
    file.write_text(source)
    setup = Setup.of(env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    result = plugin.OtherProcess(setup, tmp_path, [file]).run("test_inner.py::test_it")
    assert result.outcome == "failed"
    assert explanation in result.explanation
