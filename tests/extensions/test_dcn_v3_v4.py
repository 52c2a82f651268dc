"""``DCNv3`` and the ``DCNv4`` package."""

import pytest
import torch

from deform_compat.checking import reference
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.calls import in_float64
from deform_compat.operators.draw import random_grad
from tests.extensions.helpers import (
    UNEQUAL,
    assert_agrees,
    assert_close_to_reference,
    fast_backend,
    geometry,
    packed,
    randomised,
    wrapped,
)
from tests.support.calls import as_leaves, expected_results, ran_on, tolerance

cases = pytest.mark.parametrize(
    "options",
    [
        {**UNEQUAL, "offset_scale": 1.5},
        {"remove_center": True, "kernel": (3, 5), "channels": 9, "groups": 3},
        {"spread": 0.0},
        {"dtype": torch.float16},
        {"dtype": torch.bfloat16, "offset_dtype": torch.float32},
        {"batch": 0},
    ],
    ids=str,
)


def through_dcnv3(module, call):
    scalars = geometry(call)
    last = (256, 1) if call.remove_center else (256,)  # version 1.0 has no remove_center
    function = wrapped(
        lambda *tensors: module.dcnv3_forward(*tensors, *scalars, *last),
        lambda grad, *tensors: module.dcnv3_backward(*tensors, *scalars, grad, *last),
    )
    return function.apply(*call.tensors)


@cases
def test_dcnv3_matches_the_reference(supplied, options):
    assert_agrees(lambda call: through_dcnv3(supplied("DCNv3"), call), random_aggregate(**options))


@cases
def test_dcnv4_ext_matches_the_reference(supplied, options):
    ext, call = supplied("DCNv4.ext"), random_aggregate(**options)
    scalars, last = (*geometry(call), 256), (call.remove_center, 8, 512, False)
    function = wrapped(
        lambda *tensors: ext.dcnv4_forward(*tensors, *scalars, *last),
        lambda grad, *tensors: ext.dcnv4_backward(*tensors, *scalars, grad, *last),
    )
    assert_agrees(lambda call: function.apply(call.input, packed(call, torch.nan)), call)


@cases
def test_dcnv4_function_matches_the_reference(supplied, options):
    apply = supplied("DCNv4").DCNv4Function.apply
    assert_agrees(
        lambda c: apply(c.input, packed(c, torch.nan), *geometry(c), 256, c.remove_center),
        random_aggregate(**options),
    )


def test_dcnv4_function_at_the_size_of_upstreams_own_test(supplied):
    sizes = {"batch": 64, "channels": 128, "size": 56, "groups": 4}
    call = random_aggregate(**sizes, spread=10.0, offset_scale=2.0, dtype=torch.float16)
    offset_mask, grad = packed(call).requires_grad_(), random_grad(call)
    input = call.input.requires_grad_()
    assert offset_mask.shape == (64, 56, 56, 112)
    tuning = (8, 512, 2, 256, True, True)
    apply = supplied("DCNv4.functions.dcnv4_func").DCNv4Function.apply
    with ran_on(fast_backend(call)):
        output = apply(input, offset_mask, *geometry(call), 128, False, *tuning)
    output.backward(grad)
    assert (output.shape, output.dtype) == (input.shape, torch.float16)
    assert not offset_mask.grad[..., 108:].any()
    images = [0, 37, 63]
    grouped = offset_mask.grad[images, ..., :108].unflatten(3, (4, 27))
    gradients = (input.grad[images], grouped[..., :18].flatten(3), grouped[..., 18:].flatten(3))
    sample = call.with_tensors([tensor[images] for tensor in call.tensors])
    assert_close_to_reference(sample, output[images], grad[images], gradients)


def test_the_padding_gets_a_zero_gradient_from_the_ext(supplied):
    call = random_aggregate()
    arguments = (*geometry(call), 256, random_grad(call), 0, 8, 512, False)
    _, gradient = supplied("DCNv4.ext").dcnv4_backward(call.input, packed(call), *arguments)
    assert gradient.shape[3] == 56
    assert not gradient[..., 54:].any()


def test_the_backward_takes_what_autocast_let_into_the_forward(supplied):
    call = random_aggregate()
    mask = call.mask.bfloat16().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        output = through_dcnv3(supplied("DCNv3"), call._replace(mask=mask))
    output.backward(random_grad(call))
    _, *gradients = expected_results(call._replace(mask=mask), random_grad(call))
    torch.testing.assert_close(mask.grad, gradients[2].bfloat16())


def test_bad_arguments(supplied):
    v3, v4, call = supplied("DCNv3"), supplied("DCNv4"), random_aggregate()
    scalars, input = geometry(call), call.input
    with pytest.raises(RuntimeError, match=r"group \* group_channels = 2 \* 8"):
        v3.dcnv3_forward(*call.tensors, *scalars[:9], 8, 1.0, 256)
    with pytest.raises(TypeError, match="dcnv3_forward got 14 arguments"):
        v3.dcnv3_forward(*call.tensors, *scalars)
    with pytest.raises(RuntimeError, match="grad_output has shape"):
        v3.dcnv3_backward(*call.tensors, *scalars, random_grad(call)[:1], 256)
    with pytest.raises(RuntimeError, match="grad_output must be a tensor"):
        v3.dcnv3_backward(*call.tensors, *scalars, 256, random_grad(call))
    for channels in (48, 55):
        with pytest.raises(RuntimeError, match=f"offset_mask has {channels} channels, expected 54"):
            v4.DCNv4Function.apply(input, packed(call)[..., :channels], *scalars, 256, False)


@pytest.mark.parametrize(
    "options", [{}, {"remove_center": True}, {"dtype": torch.bfloat16}], ids=str
)
def test_dcnv4_applies_the_softmax_on_request(supplied, options):
    ext, call = supplied("DCNv4.ext"), random_aggregate(**options)
    scalars, last = (*geometry(call), 256), (call.remove_center, 8, 512, True)
    with ran_on(fast_backend(call)):
        output = ext.dcnv4_forward(call.input, packed(call), *scalars, *last)
    grad = random_grad(call)
    found = ext.dcnv4_backward(call.input, packed(call), *scalars, grad, *last)

    exact = as_leaves(in_float64(call))
    mask = exact.mask.unflatten(3, (call.groups, -1)).softmax(4).flatten(3)
    expected = reference.expected_output(exact._replace(mask=mask))
    expected.backward(grad.double())
    joined = packed(exact.with_tensors([t.grad for t in exact.tensors]))
    for ours, right in zip((output, *found), (expected, exact.input.grad, joined)):
        assert ours.dtype == call.input.dtype
        assert (ours - right).abs().max() <= tolerance(call) * right.abs().max()


def test_dcnv3_takes_an_axis_for_the_groups(supplied):
    def function(call):
        offset, mask = call.offset.unflatten(3, (2, 9, 2)), call.mask.unflatten(3, (2, 9))
        return through_dcnv3(supplied("DCNv3"), call._replace(offset=offset, mask=mask))

    assert_agrees(function, random_aggregate())


def shapes(module):
    return {key: tuple(value.shape) for key, value in module.state_dict().items()}


def test_dcnv4_has_upstreams_keys(supplied):
    layer = supplied("DCNv4").DCNv4
    assert shapes(layer(without_pointwise=True, remove_center=True, norm_layer="LN")) == {
        "offset_mask.weight": (96, 64),
        "offset_mask.bias": (96,),
    }
    assert shapes(layer(dw_kernel_size=5, center_feature_scale=True, output_bias=False)) == {
        "center_feature_scale_proj_weight": (4, 64),
        "center_feature_scale_proj_bias": (4,),
        "offset_mask_dw.weight": (64, 1, 5, 5),
        "offset_mask_dw.bias": (64,),
        "offset_mask.weight": (112, 64),
        "offset_mask.bias": (112,),
        "value_proj.weight": (64, 64),
        "value_proj.bias": (64,),
        "output_proj.weight": (64, 64),
    }
    assert not layer()(torch.randn(1, 9, 64)).any()  # the masks start at zero


@pytest.mark.parametrize("extras", [False, True])
def test_dcnv4_predicts_from_its_input_and_aggregates_the_projected_value(supplied, extras):
    options = {"dw_kernel_size": 3, "center_feature_scale": True} if extras else {}
    layer = randomised(supplied("DCNv4").DCNv4(8, group=2, offset_scale=2.0, **options)).double()
    call = random_aggregate(offset_scale=2.0, dtype=torch.float64)
    source, value = call.input, layer.value_proj(call.input)
    if extras:
        source = layer.offset_mask_dw(source.movedim(3, 1)).movedim(1, 3)
    offset, mask = layer.offset_mask(source)[..., :54].unflatten(3, (2, 27)).split([18, 9], dim=4)
    expected = reference.expected_output(
        call.with_tensors((value, offset.flatten(3), mask.flatten(3)))
    )
    if extras:
        logits = expected @ layer.center_feature_scale_proj_weight.T
        share = (logits + layer.center_feature_scale_proj_bias).sigmoid()
        expected = expected.lerp(value, share.repeat_interleave(4, dim=3))
    output = layer(call.input.flatten(1, 2), (7, 9))
    torch.testing.assert_close(output, layer.output_proj(expected).flatten(1, 2))


def test_dcnv4_needs_the_shape_of_a_map_that_is_not_square(supplied):
    layer = supplied("DCNv4").DCNv4(8, group=2)
    with pytest.raises(RuntimeError, match="63 pixels, which is not 7 x 7"):
        layer(torch.randn(1, 63, 8))
    with pytest.raises(RuntimeError, match="must have 3 dimensions"):
        layer(torch.randn(1, 7, 9, 8))
