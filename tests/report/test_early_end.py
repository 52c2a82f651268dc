"""What ``report`` and ``strict`` say when the program did not get to its end."""

import pytest

from tests.support.processes import run_code

# They ask only whether torch was imported, which would take most of each test's time.
START = """
import sys, types, deform_compat.auto
from deform_compat import dormant
dormant.wake()
sys.modules["torch"] = types.ModuleType("torch")
"""


def said(words, ending):
    result = run_code(START + ending, env={"DEFORM_COMPAT": words}, check=False)
    return result.returncode, result.stderr[result.stderr.index("deform_compat: ") :]


@pytest.mark.parametrize("words", ["report", "strict"])
@pytest.mark.parametrize("error", ["FileNotFoundError", "KeyboardInterrupt", "ImportError"])
def test_an_unrelated_crash_brings_no_advice(words, error):
    status, text = said(words, f"raise {error}")
    assert f"the program ended early, with {error}." in text
    assert len(text.splitlines()) == 1
    assert status == run_code(f"raise {error}", check=False).returncode


def test_a_crash_that_we_can_cure_names_the_cure():
    _, text = said("report", "import MultiScaleDeformableAttention")
    assert "ended early, with ModuleNotFoundError" in text
    assert "Try `extensions`, which supplies MultiScaleDeformableAttention." in text


def test_an_error_that_the_program_outlived_is_no_early_end():
    ending = "import code; code.InteractiveInterpreter().runsource('1 / 0')"
    _, text = said("report", ending)
    assert "ended early" not in text
    assert "Try `fast`" in text


@pytest.mark.slow
def test_a_table_says_that_it_is_only_a_part():
    code = """
        import deform_compat.auto
        from deform_compat.operators.conv import CONV
        from tests.support.calls import run
        run(CONV.sample())
        1 / 0
    """
    text = run_code(code, env={"DEFORM_COMPAT": "report"}, check=False).stderr
    assert "1 deformable call took" in text
    assert text.endswith("The program ended early, with ZeroDivisionError.\n")
