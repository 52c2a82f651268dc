"""The second pytest behind the ``other_process`` marker, and the messages that it exchanges.

All messages are pickles. It reads a ``Setup`` from stdin, and then one test's ID at a time. It
answers each ID with a ``Result`` on stdout.
"""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Callable
from typing import NamedTuple

import pytest


class Setup(NamedTuple):
    """The marker's arguments, in a form that can be hashed."""

    variables: frozenset[tuple[str, str]]
    prepare: Callable[..., None] | None
    arguments: tuple[object, ...]

    @classmethod
    def of(cls, env=None, prepare=None, arguments=()):
        return cls(frozenset((env or {}).items()), prepare, tuple(arguments))


class Result(NamedTuple):
    outcome: str  # "passed", "failed", "skipped" or "xfailed"
    explanation: str = ""


def serve():
    # The messages get descriptors of their own, out of the way of prints and of pytest's capture.
    requests = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    setup = pickle.load(requests)
    if setup.prepare is not None:
        setup.prepare(*setup.arguments)
    # The ordinary run chooses the tests, so -m must leave none out here.
    options = ["-q", "-m", "", "--tb=short", "-p", "no:cacheprovider"]
    sys.exit(pytest.main([*options, *sys.argv[1:]], plugins=[Server(requests, answers)]))


def is_other_process(config):
    return any(isinstance(plugin, Server) for plugin in config.pluginmanager.get_plugins())


class Server:
    """The plug-in that replaces pytest's loop over the tests."""

    def __init__(self, requests, answers):
        self._requests = requests
        self._answers = answers
        self._reports = []  # of the running test's set-up, call and teardown

    def pytest_runtest_logreport(self, report):
        self._reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        if session.testsfailed:
            return None  # pytest's own loop prints the errors of collection, and ends the process
        tests = {item.nodeid: item for item in session.items}
        while True:
            test = tests[pickle.load(self._requests)]
            self._reports.clear()
            test.ihook.pytest_runtest_protocol(item=test, nextitem=None)
            pickle.dump(self._result(), self._answers)
            self._answers.flush()

    def _result(self):
        failures = [report.longreprtext for report in self._reports if report.failed]
        if failures:
            return Result("failed", "\n".join(failures))
        for report in self._reports:
            if report.skipped and hasattr(report, "wasxfail"):
                return Result("xfailed", report.wasxfail)
            if report.skipped:
                _file, _line, reason = report.longrepr
                return Result("skipped", reason.removeprefix("Skipped: "))
        return Result("passed")
