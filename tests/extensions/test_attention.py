"""The attention extensions, called as their projects call them."""

import pytest
import torch

from deform_compat.checking import reference
from deform_compat.operators.attention.samples import random_attention
from deform_compat.operators.draw import random_grad
from tests.extensions.helpers import assert_agrees, fast_backend, randomised, wrapped
from tests.support.calls import as_leaves, expected_results, ran_on

CALL = random_attention()
DTYPES = [torch.float32, torch.float64, torch.float16]


def arguments(call):
    pixels, axes = call.spatial_shapes.prod(1), (len(call.points), -1)
    nested = [tensor.unflatten(3, axes) for tensor in (call.locations, call.weights)]
    return [call.value, call.spatial_shapes, pixels.cumsum(0) - pixels, *nested]


def through(ext, call, with_starts=True):
    value, *levels, locations, weights = arguments(call)
    levels = levels if with_starts else levels[:1]
    function = wrapped(
        lambda value, *rest: ext.ms_deform_attn_forward(value, *levels, *rest, 64),
        lambda grad, value, *rest: ext.ms_deform_attn_backward(value, *levels, *rest, grad, 64),
    )
    return function.apply(value, locations, weights)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("with_starts", [True, False], ids=["Deformable-DETR", "TrackFormer"])
def test_the_original_extension(supplied, dtype, with_starts):
    ext = supplied("MultiScaleDeformableAttention")
    assert_agrees(lambda call: through(ext, call, with_starts), random_attention(dtype=dtype))


@pytest.mark.parametrize("package", ["groundingdino", "grounding_dino.groundingdino"])
def test_groundingdinos_extension_needs_no_sources(plant, supplied, package):
    plant(package.replace(".", "/") + "/__init__.py")
    ext = supplied(plant(package.replace(".", "/") + "/layer.py", f"from {package} import _C"))._C
    assert_agrees(lambda call: through(ext, call), CALL)


def test_another_packages_c_is_not_supplied_without_its_sources(plant, supplied):
    plant("detectron2/__init__.py")
    with pytest.raises(ModuleNotFoundError):
        supplied("detectron2._C")


@pytest.mark.parametrize("dtype", DTYPES)
def test_mmcvs_function(ops, dtype):
    function = ops.multi_scale_deform_attn.MultiScaleDeformableAttnFunction
    assert_agrees(lambda call: function.apply(*arguments(call), 64), random_attention(dtype=dtype))


def test_float32_values_with_half_weights_as_detrex_passes_them(supplied):
    call = as_leaves(CALL._replace(weights=CALL.weights.half()))
    output = through(supplied("MultiScaleDeformableAttention"), call)
    output.backward(random_grad(CALL))
    exact = CALL._replace(weights=call.weights.detach().float())
    expected, *gradients = expected_results(exact, random_grad(CALL))
    torch.testing.assert_close(output, expected.float())
    torch.testing.assert_close(call.weights.grad, gradients[3].half())


def test_levels_that_do_not_follow_one_another_are_refused(supplied):
    given = arguments(CALL)
    given[2] = given[2].flip(0)
    with pytest.raises(RuntimeError, match="level_start_index is"):
        supplied("MultiScaleDeformableAttention").ms_deform_attn_forward(*given, 64)


def test_a_wrong_buffer_leaves_the_others_alone(ext):
    given = arguments(CALL)
    buffers = [torch.zeros_like(given[0]), torch.zeros_like(given[3]), torch.zeros(1)]
    with pytest.raises(RuntimeError, match="grad_attn_weight"):
        ext.ms_deform_attn_backward(*given, random_grad(CALL), *buffers, im2col_step=64)
    assert not any(buffer.any() for buffer in buffers)


@pytest.mark.parametrize("entry", ["function", "ext"])
def test_flash_deform_attn_applies_the_softmax(supplied, entry):
    call, ext = random_attention(dtype=torch.float64), supplied("DCNv4.ext")
    levels, grad = arguments(call)[1:3], random_grad(call)
    function = wrapped(
        lambda v, p: ext.flash_deform_attn_forward(v, *levels, p, 64, 4, 8, 512),
        lambda g, v, p: ext.flash_deform_attn_backward(v, *levels, p, g, 64, 4, 8, 512),
    )
    value = call.value.requires_grad_()
    packed = torch.cat([call.locations.flatten(3), call.weights], 3).requires_grad_()
    with ran_on(fast_backend(call)):
        if entry == "ext":
            output = function.apply(value, packed)
        else:
            apply = supplied("DCNv4.functions").FlashDeformAttnFunction.apply
            output = apply(value, *levels, packed, 64, 4)
    locations, logits = packed.split([24, 12], dim=3)
    exact = call._replace(locations=locations.unflatten(3, (12, 2)), weights=logits.softmax(3))
    expected = call.operator.decomposition(exact)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(
        *[torch.autograd.grad(y, (value, packed), grad) for y in (output, expected)]
    )


@pytest.mark.parametrize("boxes", [False, True])
def test_the_flash_layer(supplied, boxes):
    layer = randomised(supplied("DCNv4").FlashDeformAttn(8, 3, 2, 4))
    parts = {key.partition(".")[0] for key in layer.state_dict()}
    assert parts == {"sampling_offsets", "attention_weights", "value_proj", "output_proj"}
    query, pixels = torch.randn(2, 5, 8), torch.randn(2, CALL.value.shape[1], 8)
    points, hidden = torch.rand(2, 5, 3, 4 if boxes else 2), torch.rand(pixels.shape[:2]) < 0.2
    anchors = points[:, :, None, :, None]
    unit = anchors[..., 2:] / 8 if boxes else 1 / CALL.spatial_shapes.flip(1)[:, None]
    locations = anchors[..., :2] + layer.sampling_offsets(query).view(2, 5, 2, 3, 4, 2) * unit
    exact = CALL._replace(
        value=(layer.value_proj(pixels) * ~hidden[..., None]).unflatten(2, (2, 4)),
        locations=locations.flatten(3, 4).half().float(),
        weights=layer.attention_weights(query).view(2, 5, 2, 12).softmax(3),
    )
    output = layer(query, points, pixels, *arguments(CALL)[1:3], hidden)
    expected = layer.output_proj(reference.expected_output(exact).float())
    torch.testing.assert_close(output, expected)
