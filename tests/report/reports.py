"""Runs the programs of ``programs.py``, and reads their reports."""

import re

from deform_compat.settings import marker
from tests.support.processes import run_python

_COLUMNS = ("operator", "shapes", "dtype", "backend", "calls", "forward", "backward")


def run(*arguments, words="report", **variables):
    """Without an installed .pth file, the ``run`` command passes the variable on."""
    launcher = () if marker.find() else ("-m", "deform_compat", "run")
    return run_python(*launcher, *arguments, env={"DEFORM_COMPAT": words, **variables})


def run_named(name, *arguments, **options):
    """Runs the function of that name in ``programs.py``."""
    return run("-m", "tests.report.programs", name, *arguments, **options)


def reports(stderr):
    """Each one's text, by its label."""
    found = re.findall(r"^deform_compat(?: \[(.*)\])?: (.*\n(?:  .*\n)+)", stderr, re.MULTILINE)
    assert len(found) == len(dict(found)), stderr
    return dict(found)


def rows(report):
    cells = [re.split(r"  +", line.strip()) for line in report.splitlines()[2:]]
    return [dict(zip(_COLUMNS, row)) for row in cells if len(row) == len(_COLUMNS)]


def seconds(cell):
    number, _, unit = cell.lstrip("~").partition(" ")
    return 0 if cell == "-" else float(number) / (1e3 if unit == "ms" else 1)
