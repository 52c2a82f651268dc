"""Every page's code blocks run, in project/, which stands in for the reader's own code."""

import argparse
import re
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from tests.docs.pages import PAGES, blocks_of, script_for
from tests.docs.reader import CAN_FOLLOW, Reader
from tests.extensions.trees import binding
from tests.support.processes import ROOT, slow

pytestmark = CAN_FOLLOW

TUTORIAL = "docs/tutorial.md"  # test_tutorial.py follows it.
# These start many programs, or long ones.
SLOW = {
    "docs/how-to/draw-sampling-points.md",
    "docs/how-to/export.md",
    "docs/how-to/prove-it-in-ci.md",
    "docs/how-to/run-a-cloned-project.md",
    "docs/how-to/speed-up-onnx-runtime.md",
    "docs/how-to/speed-up.md",
    "docs/reference/commands.md",
}
WITH_CODE = [page for page in PAGES if page != TUTORIAL and script_for(blocks_of(page))]


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return Reader(tmp_path_factory.mktemp("reader"))


@pytest.fixture
def project(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("project"), tmp_path / "project")
    shutil.copytree(ROOT / "examples", folder / "examples")
    shutil.copy(ROOT / "examples" / "sampling_points.py", folder)
    source = binding("ms_deform_attn_forward", "ms_deform_attn_backward")
    (folder / "net" / "bind.cpp").write_text(source)
    torch.save({"options": argparse.Namespace(epochs=1)}, folder / "checkpoint.pth")
    Image.new("RGB", (48, 32), "orange").save(folder / "photo.png")
    return folder


@pytest.mark.parametrize("page", [slow(page) if page in SLOW else page for page in WITH_CODE])
def test_a_page_works_as_written(page, reader, project):
    output = reader.follow(page, project)
    assert not re.search(r"^Traceback", output, re.MULTILINE)
