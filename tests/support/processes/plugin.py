"""The ``other_process`` marker, which runs a whole test, with its fixtures, in a second pytest.

    @pytest.mark.other_process(env={"TRITON_INTERPRET": "1"})
    @pytest.mark.other_process(prepare=device.install, arguments=("npu",))

The process starts with the variables in ``env``, and calls ``prepare(*arguments)`` before it
imports any test. The tests of one folder share a process if their markers are equal.

The ordinary run collects these tests and reports each result, so ``-k``, ``-m``, ``-x`` and the
counts all work. ``server.py`` is the other end.
"""

import contextlib
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict

import pytest

from tests.support.processes import TIMEOUT, start_program, with_checkout_on_path
from tests.support.processes.server import Result, Setup, is_other_process

_SERVE = "from tests.support.processes.server import serve; serve()"
_MOST_CRASHES = 3
_LAST_CHARACTERS = 3000  # of a crashed process's output, which go into the test's failure


def pytest_configure(config):
    description = "other_process(env, prepare, arguments): runs in a process that is set up so"
    config.addinivalue_line("markers", description)


@pytest.hookimpl(trylast=True)  # -k and -m have made their choice by then
def pytest_collection_modifyitems(config, items):
    if is_other_process(config):
        return
    groups = defaultdict(list)
    for item in items:
        if marker := item.get_closest_marker("other_process"):
            groups[item.path.parent, Setup.of(**marker.kwargs)].append(item)

    replacements = {}
    for (_folder, setup), tests in groups.items():
        process = OtherProcess(setup, config.rootpath, sorted({test.path for test in tests}))
        config.add_cleanup(process.stop)
        for test in tests:
            replacements[test] = RemoteTest.from_parent(test.parent, name=test.name, host=process)
    items[:] = [replacements.get(item, item) for item in items]


class RemoteTest(pytest.Item):
    """Takes a test's place in the ordinary run."""

    def __init__(self, *, host, **options):
        super().__init__(**options)
        self._host = host

    def runtest(self):
        result = self._host.run(self.nodeid)
        if result.outcome == "skipped":
            pytest.skip(result.explanation)
        if result.outcome == "xfailed":
            pytest.xfail(result.explanation)
        if result.outcome != "passed":
            pytest.fail(result.explanation, pytrace=False)

    def reportinfo(self):
        return self.path, 0, self.name


class OtherProcess:
    """Runs the tests of these files on request. It starts on first use, and again after a crash."""

    def __init__(self, setup, root, files):
        self._setup = setup
        self._pytest_arguments = [f"--rootdir={root}", *[str(file) for file in files]]
        self._process = None
        self._output = None
        self._crashes = 0

    def run(self, test_id):
        if self._crashes > _MOST_CRASHES:
            return Result("failed", "The other process keeps ending.")
        if self._process is None:
            self._start()
        self._send(test_id)
        began = time.monotonic()
        result = self._receive()
        if result is not None:
            return result
        explanation = (
            f"The other process ended with exit code {self._process.returncode}, "
            f"after {time.monotonic() - began:.0f} of the {TIMEOUT} seconds that a test may take.\n"
            f"{self._last_output()}"
        )
        self._crashes += 1
        self.stop()
        return Result("failed", explanation)

    def stop(self):
        if self._process is None:
            return
        self._process.kill()
        self._process.wait()
        with contextlib.suppress(OSError):  # a request may be left in the buffer
            self._process.stdin.close()
        self._process.stdout.close()
        self._output.close()
        self._process = None

    def _start(self):
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - stop() closes it
        variables = {"PYTEST_ADDOPTS": None, **dict(self._setup.variables)}
        self._process = start_program(
            sys.executable,
            "-c",
            _SERVE,
            *self._pytest_arguments,
            env=with_checkout_on_path(variables),
            stdin=subprocess.PIPE,
            stderr=self._output,
        )
        self._send(self._setup)

    def _send(self, message):
        with contextlib.suppress(OSError):  # if the process has ended, _receive finds that out
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def _receive(self):
        """The next result, or None if the process has ended. One that hangs is killed."""
        watchdog = threading.Timer(TIMEOUT, self._process.kill)
        watchdog.start()
        try:
            return pickle.load(self._process.stdout)
        except EOFError:
            self._process.wait()
            return None
        finally:
            watchdog.cancel()

    def _last_output(self):
        self._output.seek(0)
        return self._output.read().decode(errors="replace")[-_LAST_CHARACTERS:]
