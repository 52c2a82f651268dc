"""What users have typed or stored. tests/settings/test_marker.py has the marker file."""

import pickle
import pkgutil
from pathlib import Path

import pytest
import torch

import deform_compat

PICKLES = sorted((Path(__file__).parent / "support" / "stored").glob("*.pickle"))
DOCUMENTED = """
    patch unpatch patched is_patched explain stats deform_conv2d deform_aggregate deform_attention
    export.lower export.force_decomposition testing.assert_matches_reference
    testing.reference_conv2d testing.reference_aggregate testing.reference_attention
"""
INSTALLED = "dormant.start cli.main.main"  # an editable install's .pth file and command name these


@pytest.mark.parametrize("name", (DOCUMENTED + INSTALLED).split())
def test_a_released_name_resolves(name):
    assert callable(pkgutil.resolve_name(f"deform_compat.{name}"))


@pytest.mark.parametrize("path", PICKLES, ids=lambda path: path.stem)
def test_pickled_layers_and_graphs_load_and_give_the_same_results(path):
    deform_compat.patch(extensions=True)
    stored = pickle.loads(path.read_bytes())
    assert len(stored) >= 8
    for name, (function, arguments, expected) in stored.items():
        before = deform_compat.stats()
        torch.testing.assert_close(function(*arguments), expected, msg=name)
        assert deform_compat.stats() != before, name
