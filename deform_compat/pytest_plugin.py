"""``pytest --deform-compat=WORDS``. pytest always loads this, so it imports nothing until asked."""

import os
import sys
from collections import Counter
from collections.abc import Generator
from importlib import import_module
from typing import Any

import pytest

_STATE = "deform_compat.settings.state"
_of_workers: list[dict[str, Any]] = []


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--deform-compat", metavar="WORDS", help="as in DEFORM_COMPAT: fast,verify")


def pytest_load_initial_conftests(early_config: Any) -> None:
    """Before a conftest can import the model."""
    if (text := early_config.known_args_namespace.deform_compat) is None:
        return
    from deform_compat.patching import switch
    from deform_compat.settings import demands
    from deform_compat.settings.words import Words, as_text

    if complaint := Words(text).objection:
        raise pytest.UsageError(f"--deform-compat: {complaint}")
    os.environ["DEFORM_COMPAT"] = as_text(settings := Words(text).settings)
    import_module("deform_compat.dormant").wake()
    switch.unpatch()
    demands.forget_the_outside()  # the option takes the variable's place
    if settings:
        demands.note(settings, given=vars(settings))  # so a fixture's unpatch() leaves strict on
        switch.patch_on_import(settings)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport() -> Generator[None, Any, None]:
    report = (yield).get_result()
    if mismatches := getattr(sys.modules.get(_STATE), "mismatches", None):
        if not report.failed and not hasattr(report, "wasxfail"):
            report.outcome, report.longrepr = "failed", f"This was swallowed. {mismatches[0]}"
        mismatches.clear()


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    if found := getattr(node, "workeroutput", {}).get("deform_compat"):
        _of_workers.append(found)


def pytest_sessionfinish(session: Any) -> None:
    """A worker may rightly get no deformable test, so the whole run is judged."""
    if _STATE in sys.modules:
        from deform_compat.report import findings, verdict
        from deform_compat.settings import demands, state

        verdict.is_left_to_pytest = True
        is_strict = demands.holds("strict")
        found = {"counts": dict(state.counts), "strict": is_strict, "advice": []}
        if is_strict and not verdict.was_reached():
            found["advice"] = findings.advice(state.reported)
        getattr(session.config, "workeroutput", {})["deform_compat"] = found
        _of_workers.append(found)
    if _fails_strict(session.config) and not hasattr(session.config, "workeroutput"):
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


def _fails_strict(config: Any) -> bool:
    is_unreached = all(one["advice"] or not one["strict"] for one in _of_workers)
    is_strict = any(one["strict"] for one in _of_workers) and not config.option.collectonly
    return is_strict and is_unreached and not any(one["counts"] for one in _of_workers)


def pytest_terminal_summary(terminalreporter: Any, exitstatus: int, config: Any) -> None:
    if config.option.deform_compat is not None or _fails_strict(config):
        counts = sum((Counter(one["counts"]) for one in _of_workers), Counter[str]())
        routes = ", ".join(f"{count} on {name}" for name, count in counts.most_common())
        terminalreporter.write_sep("-", f"deformable calls: {routes or 'none'}")
    if _fails_strict(config) and exitstatus == pytest.ExitCode.INTERRUPTED:
        terminalreporter.write_line("strict is on, but the run ended early.", red=True)
    elif _fails_strict(config):
        advice = dict.fromkeys(line for one in _of_workers for line in one["advice"])
        text = "\n  ".join(["strict is on, so the run fails.", *advice])
        terminalreporter.write_line(text, red=True)
