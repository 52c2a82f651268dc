import importlib

import pytest
import torch

import deform_compat
from tests.extensions.trees import planted

pytest.register_assert_rewrite("tests.extensions.helpers")


@pytest.fixture
def supplied():
    """Imports a module with the extensions on. They stay on for the test."""
    deform_compat.patch(extensions=True)
    torch.manual_seed(0)
    return importlib.import_module


@pytest.fixture
def ops(supplied):
    """The real mmcv-lite's operators, on the supplied ``mmcv._ext``."""
    pytest.importorskip("mmcv", reason="mmcv-lite is not installed")
    return supplied("mmcv.ops")


@pytest.fixture
def ext(ops, supplied):
    return supplied("mmcv._ext")


@pytest.fixture
def plant(tmp_path):
    with planted(tmp_path) as plant:
        yield plant
        deform_compat.unpatch()
