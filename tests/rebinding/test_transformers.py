"""The real transformers, under ``fast``."""

import math
from importlib import import_module

import pytest
import torch

import deform_compat
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.attention.samples import random_attention
from deform_compat.testing import assert_model_matches
from tests.extensions.helpers import fast_backend
from tests.support.calls import ran_on
from tests.support.faults import FAULTS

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


@pytest.mark.skipif(torch.__version__ < "2.6", reason="its torch.compile cannot trace the adapter")
def test_it_is_served_in_a_compiled_graph():
    module = import_module("transformers.models.deformable_detr.modeling_deformable_detr")
    layer, call = module.MultiScaleDeformableAttention(), random_attention()
    samples = [tensor.unflatten(3, (3, 4)) for tensor in (call.locations, call.weights)]
    arguments = call.value, call.spatial_shapes, call.spatial_shapes.tolist(), None, *samples, 64
    expected = layer(*arguments)
    deform_compat.patch(fast=True)
    torch._dynamo.reset()
    with ran_on(fast_backend(call)):
        found = torch.compile(layer, backend="eager", fullgraph=True)(*arguments)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_a_whole_deformable_detr_against_the_reference(transformers, monkeypatch, fault):
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_indices=[2, 3, 4]
    )
    sizes = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "num_queries": 5}
    if int(transformers.__version__.partition(".")[0]) < 5:  # its default backbone is timm's
        sizes |= {"backbone": None, "use_timm_backbone": False, "use_pretrained_backbone": False}
    config = transformers.DeformableDetrConfig(
        backbone_config=backbone, encoder_layers=2, decoder_layers=1, **sizes
    )
    torch.manual_seed(0)
    model, image = transformers.DeformableDetrModel(config).train(), torch.randn(2, 3, 64, 96)
    deform_compat.patch(fast=True)
    if not fault:
        assert_model_matches(model, pixel_values=image)  # as built, it samples at whole pixels
    for name, parameter in model.named_parameters():
        if "sampling_offsets" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    if not fault:
        return assert_model_matches(model, pixel_values=image)
    FAULTS[fault](monkeypatch, ATTENTION, "cpu")
    with pytest.raises(AssertionError, match=r"^encoder.layers.0.self_attn.attn is the first"):
        assert_model_matches(model, pixel_values=image)
