"""Runs test_interpreter.py in a child process, and reports each of its tests here.

Triton reads TRITON_INTERPRET as it is imported, so one process cannot both interpret and compile.
"""

import os
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.processes import run_python

_INTERPRETED = "test_interpreter.py"
_CHILD = pytest.StashKey()


def _run_child(session):
    selected = [item.nodeid for item in session.items if item.path.name == _INTERPRETED]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        options = ["-q", "-m", "", "-p", "no:cacheprovider", f"--junitxml={report}", *selected]
        env = {"TRITON_INTERPRET": "1", "PYTEST_ADDOPTS": ""}
        child = run_python("-m", "pytest", *options, env=env, check=False)
        cases = ElementTree.parse(report).iter("testcase") if report.exists() else []
    results = {}
    for case in cases:  # a test that fails in both its body and its teardown comes twice
        results.setdefault(f"{case.get('classname')}.{case.get('name')}", []).extend(case)
    return results, child.stdout + child.stderr


def pytest_pyfunc_call(pyfuncitem):
    if pyfuncitem.path.name != _INTERPRETED or os.environ.get("TRITON_INTERPRET") == "1":
        return None
    session = pyfuncitem.session
    if _CHILD not in session.stash:
        session.stash[_CHILD] = _run_child(session)
    results, output = session.stash[_CHILD]
    path, _, test = pyfuncitem.nodeid.partition(".py::")
    name = f"{path.replace('/', '.')}.{test.replace('::', '.')}"
    if name not in results:
        pytest.fail(f"The interpreter's process gave no result:\n{output[-3000:]}", pytrace=False)
    for entry in results[name]:
        if entry.tag in ("failure", "error"):
            pytest.fail(entry.text, pytrace=False)
        if entry.tag == "skipped":
            pytest.skip(entry.get("message"))
    return True
