"""The tutorial, on the real project. Its ``git clone`` is sent to a clone on this machine."""

import os
import re
from pathlib import Path

import pytest

from tests.docs.reader import CAN_FOLLOW, Reader

CLONES = os.environ.get("TEST_CLONES")
pytestmark = [
    *CAN_FOLLOW,
    pytest.mark.slow,
    pytest.mark.skipif(not CLONES, reason="set TEST_CLONES to a folder with Deformable-DETR"),
]


def test_the_tutorial(tmp_path):
    redirect = {
        "GIT_CONFIG_COUNT": "1",
        "GIT_CONFIG_KEY_0": f"url.{Path(CLONES).resolve()}/.insteadOf",
        "GIT_CONFIG_VALUE_0": "https://github.com/fundamentalvision/",
    }
    output = Reader(tmp_path).follow("docs/tutorial.md", tmp_path, **redirect)
    assert "deformable calls: 4 on cpu, 4 on reference" in output
    (difference,) = re.findall(r"largest difference in a box: (\S+)", output)
    assert float(difference) < 1e-4
