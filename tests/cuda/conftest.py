"""Gives test_interpreter.py another process, unless this one has TRITON_INTERPRET=1 itself.

Triton reads the variable as it is imported, so one process cannot both interpret and compile.
"""

import os

import pytest


def pytest_itemcollected(item):
    if item.path.name == "test_interpreter.py" and os.environ.get("TRITON_INTERPRET") != "1":
        item.add_marker(pytest.mark.other_process(env={"TRITON_INTERPRET": "1"}))
