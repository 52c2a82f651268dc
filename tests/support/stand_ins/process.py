"""Runs tests in a second pytest process that has a stand-in device, one at a time on request.

The ordinary run collects them and reports each result, so ``-k``, ``-x`` and the counts all work.
"""

import multiprocessing
import os

import pytest
import torch

from tests.support.stand_ins import device

_PATIENCE = 600  # seconds
_MOST_CRASHES = 3


class DeviceProcess:
    """Starts on first use, and again after a crash."""

    def __init__(self, device_name, root, folder, install=device.install):
        self._arguments = (device_name, root, folder, install)
        self._process, self._crashes = None, 0

    def run(self, test_id):
        """The outcome ("passed", "failed" or "skipped") and its explanation."""
        if self._crashes > _MOST_CRASHES:
            return "failed", "The device's process keeps ending."
        if self._process is None:
            self._start()
        try:
            self._pipe.send(test_id)
            if self._pipe.poll(_PATIENCE):
                return self._pipe.recv()
            problem = f"gave no answer in {_PATIENCE} seconds"
        except (EOFError, OSError):
            self._process.join()
            problem = f"ended with exit code {self._process.exitcode}"
        self.stop()
        self._crashes += 1
        return "failed", f"The device's process {problem}."

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, *self._arguments))
        self._process.start()
        far_end.close()

    def stop(self):
        if self._process is not None:
            self._pipe.close()
            self._process.kill()
            self._process.join()
            self._process = None


class RemoteTest(pytest.Item):
    """Takes a test's place in the ordinary run."""

    def __init__(self, *, process, **options):
        super().__init__(**options)
        self._process = process

    def runtest(self):
        outcome, explanation = self._process.run(self.nodeid)
        if outcome == "skipped":
            pytest.skip(explanation)
        if outcome != "passed":
            pytest.fail(explanation, pytrace=False)

    def reportinfo(self):
        return self.path, 0, self.name


def _serve(pipe, device_name, root, folder, install):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.environ.pop("PYTEST_ADDOPTS", None)
    torch.set_num_threads(1)  # the tensors are tiny
    install(device_name)
    options = [str(folder), f"--rootdir={root}", "--tb=short", "-p", "no:cacheprovider"]
    pytest.main(options, plugins=[Server(pipe)])


class Server:
    """The plug-in that replaces pytest's loop in the second process."""

    def __init__(self, pipe):
        self._pipe = pipe
        self._reports = []

    def pytest_runtest_logreport(self, report):
        self._reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        tests = {item.nodeid: item for item in session.items}
        while True:
            test = tests[self._pipe.recv()]
            self._reports.clear()
            test.ihook.pytest_runtest_protocol(item=test, nextitem=None)
            self._pipe.send(self._verdict())

    def _verdict(self):
        if failures := [report.longreprtext for report in self._reports if report.failed]:
            return "failed", "\n".join(failures)
        if skips := [report.longrepr[2] for report in self._reports if report.skipped]:
            return "skipped", skips[0].removeprefix("Skipped: ")
        return "passed", ""
