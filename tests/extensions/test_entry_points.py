"""How a call is matched to an entry point's signature, and what the entry points declare."""

import inspect
import itertools
import pickle

import pytest
import torch

from deform_compat.extensions.entry_points import catalogue, maskrcnn_benchmark, mmcv
from deform_compat.extensions.entry_points.facts import FACTS, Kind, entry_point
from deform_compat.operators.attention.samples import random_attention
from deform_compat.operators.conv.samples import random_conv
from tests.extensions.helpers import UNEQUAL, assert_close_to_reference, window_scalars
from tests.extensions.test_attention import arguments
from tests.support.calls import assert_same_bits

MMCVS = ("kH", "kW", "dH", "dW", "padH", "padW", "dilationH", "dilationW")
USUAL = (
    "kernel_h",
    "kernel_w",
    "stride_h",
    "stride_w",
    "pad_h",
    "pad_w",
    "dilation_h",
    "dilation_w",
)


@pytest.mark.parametrize("table", [*catalogue.DEFORMABLE, maskrcnn_benchmark.BY_NAME, mmcv.BY_NAME])
def test_the_declared_facts_agree_with_upstreams_names(table):
    for name, function in table.items():
        facts = FACTS[function]
        if "forward" not in name and "backward" not in name:
            assert facts.kind is Kind.PLAIN, name
            continue
        assert facts.kind is (Kind.FORWARD if "forward" in name else Kind.BACKWARD), name
        buffers = {
            parameter
            for parameter in inspect.signature(function).parameters
            if parameter == "output" or parameter.startswith("grad")
        }
        assert set(facts.results) == buffers - {"grad_output", "gradOutput"}, name


def lengths_of(function):
    parameters = inspect.signature(function).parameters.values()
    required = sum(parameter.default is parameter.empty for parameter in parameters)
    return set(range(required, len(parameters) + 1))


def test_no_call_fits_two_signatures_of_one_name():
    for first, second in itertools.combinations(catalogue.DEFORMABLE, 2):
        for name in first.keys() & second.keys():
            if first[name] is not second[name]:
                assert not lengths_of(first[name]) & lengths_of(second[name]), name
                assert FACTS[first[name]].is_compared == FACTS[second[name]].is_compared, name


def test_a_fact_must_name_a_parameter():
    with pytest.raises(AssertionError, match="has no parameter outptu"):
        entry_point(Kind.FORWARD, results=("outptu",))(lambda output: None)


def test_an_entry_point_belongs_to_the_supplied_module_and_shows_its_signature(supplied):
    function = supplied("deform_conv_cuda").deform_conv_forward_cuda
    assert list(inspect.signature(function).parameters)[:3] == ["input", "weight", "offset"]
    stored = pickle.dumps(function)
    assert b"deform_compat" not in stored
    assert pickle.loads(stored) is function


@pytest.mark.parametrize("spelling", [MMCVS, USUAL], ids=["mmcv's", "usual"])
def test_a_keyword_may_have_either_spelling(supplied, spelling):
    call = random_conv(**UNEQUAL, mask=False, bias=False)
    output = torch.empty(call.output_shape)
    tensors = (call.input, call.weight, call.offset, output, None, None)
    window = dict(zip(spelling, window_scalars(call)))
    supplied("deform_conv_ext").deform_conv_forward(
        *tensors, **window, group=1, deformable_group=call.offset_groups, im2col_step=1
    )
    assert_close_to_reference(call, output, None, ())


def test_a_fork_is_told_by_its_number_of_arguments_with_the_keywords(supplied):
    forward = supplied("MultiScaleDeformableAttention").ms_deform_attn_forward
    value, shapes, starts, locations, weights = arguments(random_attention())
    expected = forward(value, shapes, starts, locations, weights, im2col_step=64)
    assert_same_bits(forward(value, shapes, locations, weights, im2col_step=64), expected)


@pytest.mark.parametrize(
    ("positional", "keywords"),
    [(4, []), (7, []), (5, ["step"]), (5, ["value"]), (4, ["value_level_start_index"])],
    ids=str,
)
def test_a_call_that_fits_no_signature_says_what_is_expected(supplied, positional, keywords):
    forward = supplied("MultiScaleDeformableAttention").ms_deform_attn_forward
    with pytest.raises(TypeError) as caught:
        forward(*[None] * positional, **dict.fromkeys(keywords))
    assert str(caught.value) == (
        f"ms_deform_attn_forward got {positional + len(keywords)} arguments, expected\n"
        "  value value_spatial_shapes value_level_start_index sampling_locations attention_weights "
        "im2col_step\n"
        "  value value_spatial_shapes sampling_locations attention_weights im2col_step"
    )
