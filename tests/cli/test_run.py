"""``run`` beside ``python``. These scripts import no torch, so they are quick."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.processes import ROOT, run_python, start_program

RUN = ("-m", "deform_compat", "run")
REPORT = """
import sys
print(sys.argv, __name__, __package__, sys.path, sys.flags.optimize)
print(sys.modules["__main__"].__dict__ is globals(), "torch" in sys.modules)
"""
SETTINGS = """
import deform_compat
from deform_compat.settings import state
from deform_compat.settings.words import as_text
print(deform_compat.is_patched(), as_text(state.settings))
"""


def outcome(*arguments, **options):
    result = run_python(*arguments, check=False, **options)
    return result.returncode, result.stdout, result.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["report.py"],
        ["report.py", "--help", "-m", "--", "--settings", "two words", "", "--ver"],
        ["-m", "report", "-h", "--", "x"],
        ["-O", "report.py"],
        ["-c", REPORT, "--version"],
        ["-c", "raise SystemExit(42)"],
        ["-c", "raise SystemExit('a message')"],
        ["-c", "1 / 0"],
        ["absent.py"],
        ["-c", "import os; os._exit(-0x3FFFFFFB)"],  # on Windows, the status of a crash
        ["-c", "import sys; print(ascii(sys.argv))", "naïve 目录", 'a "b" \\', "%PATH% & *"],
    ],
    ids=range(11),
)
def test_behaves_as_python_does(tmp_path, arguments):
    (tmp_path / "report.py").write_text(REPORT)
    assert outcome(*RUN, *arguments, cwd=tmp_path) == outcome(*arguments, cwd=tmp_path)


@pytest.mark.skipif(os.name != "posix", reason="it sends a POSIX signal")
@pytest.mark.parametrize(("handler", "status"), [("raise", -signal.SIGINT), ("sys.exit(3)", 3)])
def test_ctrl_c_reaches_the_script(handler, status):
    code = (
        "import signal, sys, time\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a CI job may ignore it
        f"try: print(input(), flush=True); time.sleep(60)\nexcept KeyboardInterrupt: {handler}"
    )
    with start_program(sys.executable, *RUN, "-c", code, stdin=subprocess.PIPE) as process:
        process.stdin.write(b"ready\n")
        process.stdin.flush()
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(signal.SIGINT)
        assert process.wait() == status


@pytest.mark.skipif(os.name != "nt", reason="it needs a Windows console")
@pytest.mark.parametrize(("handler", "status"), [("raise", 0xC000013A), ("sys.exit(3)", 3)])
def test_ctrl_c_reaches_the_script_on_windows(handler, status):
    """The script presses the key itself, in a console that only it and ``run`` share."""
    code = (
        "import ctypes, signal, sys, time\n"
        "ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)\n"  # a CI job may ignore it
        "try:\n"
        "    ctypes.windll.kernel32.GenerateConsoleCtrlEvent(signal.CTRL_C_EVENT, 0)\n"
        "    for _ in range(600): time.sleep(0.1)\n"
        f"except KeyboardInterrupt: time.sleep(0.5); print('saved'); {handler}"
    )
    result = run_python(*RUN, "-c", code, check=False, creationflags=subprocess.CREATE_NO_WINDOW)
    assert (result.returncode, result.stdout) == (status, "saved\n")
    assert result.stderr.count("Traceback") == (handler == "raise")


@pytest.mark.parametrize(
    ("variable", "options", "expected"),
    [
        ("", [], "1"),
        ("0", ["--"], "1"),
        ("Fast", [], "fast"),
        ("fast", ["--settings", "verify"], "verify"),
        ("", ["--settings=backend=portable"], "backend=portable"),
    ],
)
def test_children_get_the_settings(variable, options, expected):
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {SETTINGS!r}])"
    result = run_python(*RUN, *options, "-c", parent, env={"DEFORM_COMPAT": variable})
    assert result.stdout == f"True {expected}\n"


def test_the_users_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("owner = 'user'")
    code = SETTINGS + "import sitecustomize; print(sitecustomize.owner)"
    result = run_python(*RUN, "-c", code, env={"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path}"})
    assert result.stdout == "True 1\nuser\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["--settings", "fats", "x.py"], "unknown word 'fats'"),
        (["--settings"], "expected one argument"),
    ],
)
def test_bad_usage(arguments, message):
    status, _, error = outcome(*RUN, *arguments)
    assert status == 2
    assert message in error
