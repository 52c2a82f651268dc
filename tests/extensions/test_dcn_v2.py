"""``dcn_v2`` and ``_ext``."""

import pytest
import torch

from deform_compat.checking import reference
from deform_compat.operators.conv.samples import random_conv
from deform_compat.operators.draw import random_grad
from tests.extensions.helpers import UNEQUAL, assert_agrees, randomised, window_scalars, wrapped
from tests.support.calls import expected_results

CASES = [{**UNEQUAL, "offset_groups": 2}, {"spread": 0.0}, {"dtype": torch.float16}, {"batch": 0}]


def in_upstream_order(call):
    return call.input, call.offset, call.mask, call.weight, call.bias


def through_ext(ext, call):
    scalars = (*window_scalars(call), call.offset_groups)
    function = wrapped(
        lambda x, o, m, w, b: ext.dcn_v2_forward(x, w, b, o, m, *scalars),
        lambda grad, x, o, m, w, b: ext.dcn_v2_backward(x, w, b, o, m, grad, *scalars),
    )
    return function.apply(*in_upstream_order(call))


@pytest.mark.parametrize("options", CASES, ids=str)
def test_ext_matches_the_reference(supplied, options):
    assert_agrees(lambda call: through_ext(supplied("_ext"), call), random_conv(**options))


@pytest.mark.parametrize("options", CASES, ids=str)
def test_dcn_v2_conv_matches_the_reference(supplied, options):
    conv = supplied("dcn_v2").dcn_v2_conv
    assert_agrees(
        lambda call: conv(*in_upstream_order(call), *call.window[1:], call.offset_groups),
        random_conv(**options),
    )


def test_the_backward_takes_what_autocast_let_into_the_forward(supplied):
    call = random_conv()
    offset = call.offset.bfloat16().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        output = through_ext(supplied("_ext"), call._replace(offset=offset))
    output.backward(random_grad(call))
    exact = call._replace(offset=offset.float(), zero_edge=True)
    expected, *gradients = expected_results(exact, random_grad(call))
    torch.testing.assert_close(output, expected.float())
    torch.testing.assert_close(offset.grad, gradients[1].bfloat16())


def test_dcn_has_upstreams_keys_and_starts_as_half_a_convolution(supplied):
    layer = supplied("dcn_v2").DCN(4, 6, kernel_size=(3, 2), stride=1, padding=1)
    assert {key: tuple(value.shape) for key, value in layer.state_dict().items()} == {
        "weight": (6, 4, 3, 2),
        "bias": (6,),
        "conv_offset_mask.weight": (18, 4, 3, 2),
        "conv_offset_mask.bias": (18,),
    }
    assert 0.9 < layer.weight.abs().max() * 24**0.5 <= 1
    input = torch.randn(2, 4, 5, 7)
    plain = torch.nn.functional.conv2d(input, layer.weight, padding=1)
    torch.testing.assert_close(layer(input), plain / 2)


def test_dcn_splits_its_prediction_into_offset_and_mask(supplied):
    layer = randomised(supplied("dcn_v2").DCN(8, 8, 3, 2, 1, deformable_groups=2)).double()
    call = random_conv(stride=2, offset_groups=2, dtype=torch.float64)
    first, second, third = layer.conv_offset_mask(call.input).chunk(3, dim=1)
    tensors = (call.input, torch.cat([first, second], 1), layer.weight, layer.bias, third.sigmoid())
    torch.testing.assert_close(
        layer(call.input), reference.expected_output(call.with_tensors(tensors))
    )


def test_stated_groups_must_agree_with_the_tensors(supplied):
    layer, call = supplied("dcn_v2").DCNv2(8, 8, 3, 1, 1), random_conv(offset_groups=2)
    with pytest.raises(RuntimeError, match="1 deformable groups"):
        layer(call.input, call.offset, call.mask)
    with pytest.raises(RuntimeError, match="input has 16 channels"):
        layer(call.input.repeat(1, 2, 1, 1), call.offset, call.mask)


def test_ext_says_what_it_is(supplied):
    with pytest.raises(AttributeError, match="stand-in for an extension"):
        _ = supplied("_ext").roi_pooling
