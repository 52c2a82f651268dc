import pytest

from deform_compat import dormant
from deform_compat.extensions import finder
from deform_compat.extensions.rebinding import table
from deform_compat.startup.words import valid_words
from tests.support.processes import run_code

START = """
import os, sys, importlib.util
from deform_compat import dormant
for name in dormant.WAKERS:  # another package's .pth file may have loaded one
    sys.modules.pop(name, None)
os.environ["DEFORM_COMPAT"] = {!r}
dormant.start()
def awake():
    return "deform_compat.startup" in sys.modules
"""


def test_every_supplied_extension_wakes_it():
    assert not [name for name in finder._FILES if dormant.WAKERS.isdisjoint(name.split("."))]


def test_it_wakes_before_any_rebound_module_loads():
    for ending, _, _ in (*table.FAST, *table.EXTENSIONS):
        assert not dormant.WAKERS.isdisjoint(ending.split(".")[:-1]), ending


def test_every_valid_word_lets_it_sleep():
    assert set(valid_words().removeprefix("Valid words: ").split(", ")) == dormant.USUAL_WORDS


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
