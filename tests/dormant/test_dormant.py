import pytest

from tests.support.processes import run_code

START = """
import os, sys, importlib.util
from deform_compat import dormant
for name in dormant.WAKERS:  # another package's .pth file may have loaded one
    sys.modules.pop(name, None)
os.environ["DEFORM_COMPAT"] = {!r}
dormant.start()
def awake():
    return "deform_compat.settings" in sys.modules
"""


@pytest.mark.parametrize("variable", ["1", "0", "Fast, verify,", "backend=portable"])
def test_it_sleeps_through_unrelated_imports(variable):
    run_code(START.format(variable) + "import json; assert not awake()")


@pytest.mark.parametrize(
    "variable", ["fsat", "backend=gpu", "backend=cpu,backend=npu", "fast, no verify"]
)
def test_a_mistake_is_reported_at_start_up(variable):
    assert run_code(START.format(variable)).stderr.count("Valid words") == 1


def test_the_import_that_wakes_it_is_served():
    check = "assert 'supplied' in importlib.util.find_spec('dcn_v2').origin"
    run_code(START.format("extensions") + check)


def test_the_variable_counts_as_it_was_at_start_up():
    check = "del os.environ['DEFORM_COMPAT']; import deform_compat as d; assert d.is_patched()"
    run_code(START.format("1") + check)


def test_unpatch_calls_it_off():
    check = "import deform_compat as d; d.unpatch(); dormant.wake(); assert not d.is_patched()"
    run_code(START.format("1") + check)
