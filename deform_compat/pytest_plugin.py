"""``pytest --deform-compat=WORDS``.

pytest loads this module in every run, so it imports the rest of the package only when asked.
"""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Generator
from typing import TYPE_CHECKING, NamedTuple

import pytest

if TYPE_CHECKING:
    from pluggy import Result

_STATE_MODULE = "deform_compat.settings.state"  # If it is not loaded, nothing has used the package.
_OUTPUT_KEY = "deform_compat"  # in the dict that an xdist worker sends to the controller


class _Summary(NamedTuple):
    """What one process of the run saw. xdist can send only built-in types as its fields."""

    counts: dict[str, int]  # of forward calls, by back end
    is_strict: bool
    meets_strict: bool  # It is strict, and a call reached it or one of its children.
    advice: list[str]


_summaries: list[_Summary] = []  # of this process and of its xdist workers


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--deform-compat", metavar="WORDS", help="as in DEFORM_COMPAT: fast,verify")


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Applies the option, before a conftest can import the model."""
    text = early_config.known_args_namespace.deform_compat
    if text is None:
        return
    from deform_compat import dormant
    from deform_compat.patching import switch
    from deform_compat.settings import demands
    from deform_compat.settings.words import Words, as_text

    words = Words(text)
    if words.objection:
        raise pytest.UsageError(f"--deform-compat: {words.objection}")
    settings = words.settings
    os.environ["DEFORM_COMPAT"] = as_text(settings)

    # The option takes the variable's place, so whatever the variable started is undone.
    dormant.wake()
    switch.unpatch()
    demands.forget_the_outside()
    if settings is not None:
        # The option counts as the program's own wish, so a fixture's unpatch() leaves strict on.
        demands.note(settings, given=vars(settings))
        switch.patch_on_import(settings)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport() -> Generator[None, Result[pytest.TestReport], None]:
    """Fails a test in which ``verify`` found a wrong result, even if the error was caught."""
    outcome = yield
    report = outcome.get_result()
    mismatches = getattr(sys.modules.get(_STATE_MODULE), "mismatches", None)
    if not mismatches:
        return
    if not report.failed and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"This was swallowed. {mismatches[0]}"
    mismatches.clear()  # This test has answered for them, so they need not fail the process.


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: object) -> None:
    """xdist calls this in the controller when a worker ends. A crashed worker has no output."""
    fields = getattr(node, "workeroutput", {}).get(_OUTPUT_KEY)
    if fields is not None:
        _summaries.append(_Summary(**fields))


def pytest_sessionfinish(session: pytest.Session) -> None:
    """A worker may rightly get no deformable test, so strict judges the whole run."""
    worker_output = getattr(session.config, "workeroutput", None)  # None outside an xdist worker
    if _STATE_MODULE in sys.modules:
        from deform_compat.report import verdict

        verdict.is_left_to_pytest = True
        summary = _summarize_this_process()
        _summaries.append(summary)
        if worker_output is not None:
            worker_output[_OUTPUT_KEY] = summary._asdict()
    if worker_output is None and _fails_strict(session.config) and not session.exitstatus:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def _summarize_this_process() -> _Summary:
    from deform_compat.report import findings, verdict
    from deform_compat.settings import demands, state

    is_strict = demands.holds("strict")
    meets_strict = is_strict and verdict.was_reached()
    advice = findings.advice(state.reported) if is_strict and not meets_strict else []
    return _Summary(dict(state.counts), is_strict, meets_strict, advice)


def _fails_strict(config: pytest.Config) -> bool:
    if config.option.collectonly or not any(summary.is_strict for summary in _summaries):
        return False
    return not any(summary.meets_strict or summary.counts for summary in _summaries)


def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, exitstatus: int, config: pytest.Config
) -> None:
    fails_strict = _fails_strict(config)
    if fails_strict or config.option.deform_compat is not None:
        terminalreporter.write_sep("-", f"deformable calls: {_calls_by_backend()}")
    if not fails_strict:
        return
    if exitstatus == pytest.ExitCode.INTERRUPTED:
        terminalreporter.write_line("strict is on, but the run ended early.", red=True)
        return
    advice = [line for summary in _summaries for line in summary.advice]
    lines = ["strict is on, so the run fails.", *dict.fromkeys(advice)]
    terminalreporter.write_line("\n  ".join(lines), red=True)


def _calls_by_backend() -> str:
    totals: Counter[str] = Counter()
    for summary in _summaries:
        totals += Counter(summary.counts)
    if not totals:
        return "none"
    return ", ".join(f"{count} on {backend}" for backend, count in totals.most_common())
