"""The real transformers, under ``fast``."""

import math
from importlib import import_module

import pytest
import torch

import deform_compat
from deform_compat.operators.attention.samples import random_attention
from tests.extensions.helpers import fast_backend
from tests.support.calls import ran_on

pytestmark = pytest.mark.filterwarnings("error:deform_compat")


@pytest.fixture(autouse=True)
def transformers():
    module = pytest.importorskip("transformers", reason="transformers is not installed")
    if not module.is_torch_available():
        pytest.skip("this transformers needs a newer torch")
    return module


@pytest.mark.parametrize("name", ["locations", "weights"])
def test_a_nan_shows_where_it_did(name):
    module = import_module("transformers.models.deformable_detr.modeling_deformable_detr")
    layer, call = module.MultiScaleDeformableAttention(), random_attention()
    call.locations[1, 5, 0, 2] = 7.0  # far outside
    getattr(call, name)[1, 5, 0, 2] = getattr(call, name)[0, 3, 1, 6] = math.nan
    samples = [tensor.unflatten(3, (3, 4)) for tensor in (call.locations, call.weights)]
    arguments = call.value, call.spatial_shapes, call.spatial_shapes.tolist(), None, *samples, 64
    expected = layer(*arguments)
    deform_compat.patch(fast=True)
    with ran_on(fast_backend(call)):
        torch.testing.assert_close(layer(*arguments), expected, equal_nan=True)
    assert expected.isnan().sum() == 2 * call.value.shape[3]
