import re

import pytest

from tests.support.processes import run_python


@pytest.mark.slow
@pytest.mark.parametrize(("words", "backend"), [("", "native"), ("fast", "cpu")])
def test_the_example_learns_and_prints_its_route(words, backend):
    pytest.importorskip("sklearn")
    command = "examples/train_digits.py", "--device", "cpu", "--epochs", 2
    output = run_python(*command, env={"DEFORM_COMPAT": words}).stdout
    assert float(re.findall(r"accuracy ([\d.]+)%", output)[-1]) > 85
    assert str({backend: 116}) in output
