import re

import pytest

from tests.support.processes import run_python


@pytest.mark.slow
def test_the_example_learns_and_prints_its_route():
    pytest.importorskip("sklearn")
    output = run_python("examples/train_digits.py", "--device", "cpu", "--epochs", 2).stdout
    assert float(re.findall(r"accuracy ([\d.]+)%", output)[-1]) > 85
    assert "{'native': 116}" in output
