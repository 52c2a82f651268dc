"""The parity suite, on compiled kernels."""

import pytest
import torch

import deform_compat
from deform_compat.cuda import conv, conv_plans, launch
from deform_compat.operators.aggregate import AGGREGATE
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.conv import CONV, CONV3D
from deform_compat.operators.conv.call import ConvTensors
from deform_compat.operators.conv.samples import random_conv
from tests.cuda.on_emulator import DTYPES, HAS_TENSOR_CORES, ON_EMULATOR
from tests.cuda.suite import (
    TritonAggregateParity,
    TritonAttentionParity,
    TritonConv3dParity,
    TritonConvParity,
)
from tests.cuda.support import fewer_examples
from tests.support.calls import assert_matches_reference, ran_on, run, run_with_gradients
from tests.support.memory import training_scratch_bytes
from tests.support.parity.other_ranks import Conv1dParity

pytestmark = ON_EMULATOR
needs_tf32 = pytest.mark.skipif(not HAS_TENSOR_CORES, reason="this GPU has no TF32")

# These tests share the kernels of each suite's usual layer.
_OF_ANY_OPERATOR = ("test_each_gradient_alone", "test_any_strides", "test_a_misaligned")
_OF_A_WINDOW = (
    *_OF_ANY_OPERATOR,
    "test_a_long_side",
    "test_zero_offsets",
    "test_whole_number_offsets",
    "test_arguments_are_untouched",
    "test_a_nan_offset_spoils",
    "test_huge_offsets",
    "test_a_map_that_is_all_padding",
    "test_tiles_of_pixels_that_span_images",
)


class _Emulated:
    backend = "triton"
    dtypes = DTYPES

    @pytest.fixture(autouse=True)
    def _few_examples(self):
        with fewer_examples(4):
            yield


class TestConv(_Emulated, TritonConvParity):
    quick_tests = (
        *_OF_A_WINDOW,
        "test_tilings[several-output-tiles-torch.float16]",
        "test_tilings[padded-runs-torch.float32]",
        "test_tilings[bundles-across-offset-groups-torch.float16]",
        "test_a_small_call_is_cut_into_parts",
        "test_a_transposed_product",
        "test_planes_with_several_tiles",
    )


class TestConv1d(_Emulated, Conv1dParity):
    quick_tests = ("test_whole_offsets_and_the_edge[float32]",)


class TestConv3d(_Emulated, TritonConv3dParity):
    # All but the last share their kernels.
    quick_tests = (
        "test_whole_offsets_and_the_edge[float32]",
        "test_a_wild_offset",
        "test_tiles_of_pixels_that_span",
        "test_a_backward_in_slices",
        "test_a_large_volume_has_an_images_precision_or_is_declined[dilated-depth]",
    )


@pytest.mark.parametrize("batch", [1, 2])
def test_a_volume_trains_in_less_than_half_the_offsets_memory(monkeypatch, batch):
    """No kernel runs. The limit for a batch's scratch shrinks as the volume does from a scan's."""
    monkeypatch.setattr(conv_plans, "_SCRATCH_BYTES", 1 << 18)
    monkeypatch.setattr(launch, "start", lambda *arguments: None)
    monkeypatch.setattr(conv.TritonConv, "reasons", lambda backend, call: [])
    call = random_conv(4, 4, rank=3, batch=batch, size=(16, 32, 32), mask=False)
    assert training_scratch_bytes(call, "triton") <= call.offset.nbytes / 2


class TestAggregate(_Emulated, TritonAggregateParity):
    quick_tests = (*_OF_A_WINDOW, "test_tilings[padded")


class TestAttention(_Emulated, TritonAttentionParity):
    quick_tests = (
        *_OF_ANY_OPERATOR,
        "test_tilings[padded",
        "test_huge_locations",
        "test_a_nan_shows",
        "test_a_nan_pixel",
        "test_an_empty_level",
        "test_shapes_that_stop_fitting",
        "test_under_the_extensions_rule_it_counts_for_nothing[float32]",
    )


@needs_tf32
class TestConvInTf32(_Emulated, TritonConvParity):
    dtypes = (torch.float32,)
    quick_tests = _OF_A_WINDOW

    @pytest.fixture(autouse=True)
    def _allow_tf32(self, gpu):
        gpu.allows_tf32 = True


@needs_tf32
def test_tf32_operands_are_rounded(gpu):
    """The tensor cores' own truncation would take a tenth of a percent off each of these sums."""
    gpu.allows_tf32 = True
    call = random_conv(batch=1, size=5, padding=0, spread=0.0)
    almost_one = 1 - 2**-13
    call.mask.fill_(1)
    call.bias.zero_()
    call.input.fill_(almost_one)
    call.weight.fill_(-almost_one)
    call.input.view(torch.int32)[0, 0, 0, 0] = 2**31 - 1  # A carry would undo this NaN of a GPU's.
    deform_compat.patch(backend="triton")
    with ran_on("triton"):
        output = run(call)
    assert output[0, :, 0, 0].isnan().all()
    assert (output[0, :, 1:] == -8 * 9).all()
    call.input.fill_(almost_one)
    _, gradients = run_with_gradients(call, grad=torch.full_like(output, almost_one))
    assert (ConvTensors(*gradients).input[0, :, 2, 2] == -8 * 9).all()
    assert (ConvTensors(*gradients).weight == 9).all()


@needs_tf32
@pytest.mark.slow
@pytest.mark.parametrize("rank", [1, 3])
def test_other_ranks_in_tf32(gpu, rank):
    gpu.allows_tf32 = True
    deform_compat.patch(backend="triton")
    assert_matches_reference(random_conv(rank=rank, kernel=2), "triton")


def test_each_quick_test_exists():
    for suite in _Emulated.__subclasses__():
        for start in suite.quick_tests:
            assert any(name.startswith(start.partition("[")[0]) for name in dir(suite)), start


@pytest.mark.each_triton
@pytest.mark.parametrize(
    "operator", [CONV, CONV3D, AGGREGATE, ATTENTION], ids=lambda one: one.short_name
)
def test_each_kernel_once(operator):
    deform_compat.patch(backend="triton")
    assert_matches_reference(operator.sample(**operator.typical, dtype=torch.float16), "triton")
