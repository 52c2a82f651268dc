"""Whether ``strict`` and ``report`` hold at the end, after the program has had its say."""

import pytest

import deform_compat
from deform_compat.patching import attachments, switch
from deform_compat.report import process, verdict
from deform_compat.settings import demands, state
from deform_compat.settings.words import Words
from tests.report.reports import run
from tests.support.processes import slow

each_flag = pytest.mark.parametrize("flag", ["strict", "report"])


@pytest.fixture
def start_under(monkeypatch):
    """As a process does that has the variable, but with nothing to happen at this one's exit."""
    monkeypatch.setattr(verdict, "arm", lambda strict: None)
    monkeypatch.setattr(process, "arm", lambda: None)
    monkeypatch.setattr(demands, "_by_program", set())
    monkeypatch.setattr(demands, "_from_outside", set())

    def start(words):
        monkeypatch.setenv("DEFORM_COMPAT", words)
        switch.patch_on_import(Words(words).settings)

    return start


def a_block(**settings):
    with deform_compat.patched(**settings):
        pass


def off_then_a_block(flag):
    deform_compat.patch(**{flag: False})
    a_block()


def off_then_on(flag):
    deform_compat.unpatch()
    deform_compat.patch()


@each_flag
@pytest.mark.parametrize(
    ("program", "holds"),
    [
        pytest.param(lambda flag: None, True, id="nothing"),
        pytest.param(lambda flag: deform_compat.patch(fast=False), True, id="another setting"),
        pytest.param(lambda flag: deform_compat.patch(**{flag: False}), False, id="False"),
        pytest.param(lambda flag: deform_compat.unpatch(), False, id="unpatch"),
        pytest.param(lambda flag: a_block(**{flag: False}), True, id="False in a block"),
        (off_then_a_block, False),
        (off_then_on, True),
    ],
)
def test_what_the_variable_asks_gives_way(start_under, flag, program, holds):
    start_under(flag)
    program(flag)
    assert demands.holds(flag) == holds
    assert state.reporting == (holds and flag == "report")


@each_flag
def test_what_the_program_asks_holds_until_it_says_otherwise(start_under, flag):
    start_under("1")
    a_block(**{flag: True})
    deform_compat.unpatch()
    assert demands.holds(flag)
    deform_compat.patch(**{flag: False})
    assert not demands.holds(flag)


def test_a_block_can_keep_its_calls_out_of_the_report(start_under):
    start_under("report")
    with deform_compat.patched(report=False):
        assert not state.reporting
    assert state.reporting


def test_a_patch_that_fails_leaves_strict_to_fail_the_process(start_under, monkeypatch):
    def fails():
        raise RuntimeError("no kernels")

    monkeypatch.setattr(attachments, "attach_to_torchvision", fails)
    with pytest.warns(RuntimeWarning, match="could not patch torchvision"):
        start_under("strict")
    assert not deform_compat.is_patched()
    assert demands.holds("strict")


@pytest.mark.parametrize("call", ["unpatch()", slow("patch(strict=False, report=False)")])
def test_the_process_then_ends_in_silence(call):
    code = f"import torch, deform_compat; deform_compat.{call}"
    assert run("-c", code, words="strict,report").stderr == ""
