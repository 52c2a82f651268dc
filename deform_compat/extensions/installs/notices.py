"""Says what an install has left out.

pip hides all that a build prints, unless the build fails. So in pip's own process we name a file,
to which its builds write, and print that file as pip ends.
"""

from __future__ import annotations

import atexit
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

_VARIABLE = "DEFORM_COMPAT_NOTICES"


def say(notice: str) -> None:
    line = f"deform_compat: {notice}"
    print(line, file=sys.stderr)
    if os.path.isfile(os.environ.get(_VARIABLE, "")):
        with open(os.environ[_VARIABLE], "a", encoding="utf-8") as file:
            print(line, file=file)


def collect(undo: ExitStack) -> None:
    if _VARIABLE in os.environ:  # This pip was started by another one, which will print the file.
        return
    descriptor, name = tempfile.mkstemp(prefix="deform_compat-")
    os.close(descriptor)
    os.environ[_VARIABLE] = name
    undo.callback(os.environ.pop, _VARIABLE, None)
    atexit.register(_print_and_remove, Path(name))


def _print_and_remove(file: Path) -> None:
    sys.stderr.write(file.read_text("utf-8"))
    file.unlink()
