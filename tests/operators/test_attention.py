"""``deform_attention``: its forms, its errors and its derivatives."""

import numpy as np
import pytest
import torch

import deform_compat
from deform_compat import deform_attention, testing
from deform_compat.cli.benchmarking.baselines import grid_sample_attention
from deform_compat.operators import crops
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.attention.call import AttentionTensors
from deform_compat.operators.attention.samples import random_attention
from deform_compat.operators.draw import random_grad
from tests.support.calls import as_leaves, assert_same_bits, ran_on, run, run_with_gradients
from tests.support.faults import plant
from tests.support.ways import own_backend

CALL = random_attention()
LEVELS = CALL.spatial_shapes.tolist()
GOOD = {
    "value": CALL.value,
    "spatial_shapes": LEVELS,
    "locations": CALL.locations.unflatten(3, (3, 4)),
    "weights": CALL.weights.unflatten(3, (3, 4)),
}


@pytest.mark.parametrize("points", [4, (3, 6, 3)])
def test_it_equals_the_grid_sample_form_that_models_carry(points):
    call = as_leaves(random_attention(points=points, dtype=torch.float64))
    function, tensors = grid_sample_attention(call)
    expected = function(*tensors)
    with ran_on(own_backend(call)):
        output, gradients = run_with_gradients(call)
    torch.testing.assert_close(output, expected)
    gradients = AttentionTensors(*gradients)
    torch.testing.assert_close(
        (gradients.value, gradients.locations, gradients.weights),
        torch.autograd.grad(expected, tensors, random_grad(call)),
    )


@pytest.mark.parametrize(
    "shapes",
    [
        LEVELS,
        tuple(torch.Size(level) for level in LEVELS),
        np.array(LEVELS),
        CALL.spatial_shapes,
        CALL.spatial_shapes.int(),
        list(CALL.spatial_shapes),
        [tuple(level) for level in CALL.spatial_shapes],
    ],
    ids=["list", "sizes", "numpy", "int64", "int32", "rows", "scalars"],
)
def test_each_form_of_the_shapes(shapes):
    arguments = {**GOOD, "spatial_shapes": shapes}
    assert_same_bits(deform_attention(**arguments), run(CALL))
    torch.testing.assert_close(testing.reference_attention(**arguments).float(), run(CALL))


def test_a_list_first_seen_in_inference_mode_can_be_trained_with():
    call = as_leaves(random_attention(levels=[(3, 11)]))
    with torch.inference_mode():
        deform_attention(call.value, [(3, 11)], call.locations, call.weights, points=[4])
    deform_attention(
        call.value, [(3, 11)], call.locations, call.weights, points=[4]
    ).sum().backward()
    assert call.value.grad.any()


def test_the_assertion_takes_the_usual_form():
    def right(*arguments):
        return deform_attention(*arguments)

    def wrong(*arguments):
        return deform_attention(*arguments) * 1.001

    leaves = [
        argument.clone().requires_grad_() if torch.is_tensor(argument) else argument
        for argument in GOOD.values()
    ]
    testing.assert_matches_reference(right, *leaves)
    with pytest.raises(AssertionError, match="output is off"):
        testing.assert_matches_reference(wrong, *leaves)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"spatial_shapes": [(7, 9), (4, 5), (2, 2)]}, "makes 87 pixels, but value has 89"),
        ({"spatial_shapes": torch.tensor([(7, 9), (4, 5), (2, 2)])}, "makes 87 pixels"),
        ({"spatial_shapes": [(-7, -9), (4, 5), (2, 3)]}, "height must be at least 0"),
        ({"spatial_shapes": [(7.0, 9), (4, 5), (2, 3)]}, "must hold integers"),
        ({"spatial_shapes": CALL.spatial_shapes.float()}, "integer .* got float32"),
        ({"spatial_shapes": [7, 9]}, "a list of .height, width."),
        ({"spatial_shapes": None}, "a list of .height, width."),
        ({"spatial_shapes": [(89, 1)]}, "has 1 levels, but locations or points have 3"),
        ({"value": CALL.value.flatten(2)}, "value must have 4 dimensions"),
        ({"value": None}, "value must be a tensor"),
        ({"value": CALL.value[:1]}, "invalid batch size of locations"),
        ({"value": CALL.value[:, :, :1]}, "expected value's 1 heads"),
        ({"value": CALL.value.long()}, "value must be float32"),
        ({"locations": GOOD["locations"].double()}, "locations is float64"),
        ({"locations": GOOD["locations"][..., :1]}, "2 for x and y"),
        ({"locations": CALL.locations}, "locations must have 6 dimensions"),
        ({"weights": CALL.weights.unflatten(3, (4, 3))}, "weights has 4 levels of 3 points"),
        ({"weights": GOOD["weights"][:, :5]}, "one value for each location"),
        ({"weights": GOOD["weights"].to("meta")}, "weights is on meta"),
        ({"points": [4, 4, 4]}, "locations must have 5 dimensions"),
        ({"points": 4}, "points must list"),
        ({"points": [4, 4, 5], "locations": CALL.locations, "weights": CALL.weights}, "13 points"),
    ],
)
def test_bad_arguments(changes, message):
    deform_attention(**GOOD)  # A remembered validation must not let the next call through.
    deform_compat.patch()
    with pytest.raises(RuntimeError, match=message):
        deform_attention(**{**GOOD, **changes})
    assert deform_compat.stats() == {}


@pytest.mark.parametrize("empty", [{"batch": 0}, {"queries": 0}, {"levels": [(0, 0)]}])
def test_empty_tensors(empty):
    call = random_attention(**empty)
    output, gradients = run_with_gradients(call)
    assert output.shape == call.output_shape
    assert not any(result.any() for result in (output, *gradients) if result is not None)


@pytest.mark.parametrize("backend", ["cpu", "grid_sample", "portable"])
@pytest.mark.parametrize(("name", "harmless"), [("locations", -1.0), ("weights", 0.0)])
def test_nan_to_num_makes_a_nan_sample_count_for_nothing(backend, name, harmless):
    backend = own_backend(CALL) if backend == "cpu" else backend
    deform_compat.patch(backend=backend)
    sample = (0, 1, 1, 2)  # Its image, query, head and point.
    spoilt = getattr(CALL, name).clone()
    spoilt[sample] = torch.nan
    weights = CALL.weights.clone()
    weights[sample] = 0
    with ran_on(backend, 3):
        assert run(CALL._replace(**{name: spoilt})).isnan().any()
        mended = run(CALL._replace(**{name: spoilt.nan_to_num(harmless)}))
        torch.testing.assert_close(mended, run(CALL._replace(weights=weights)))


def test_autocast_keeps_float32_locations():
    value = GOOD["value"].bfloat16()
    weights = GOOD["weights"].half()
    expected = deform_attention(value, LEVELS, GOOD["locations"], weights.float())
    with torch.autocast("cpu"):
        assert_same_bits(deform_attention(value, LEVELS, GOOD["locations"], weights), expected)


def test_higher_and_forward_derivatives():
    options = {"batch": 1, "queries": 2, "levels": [(2, 3), (1, 2)], "points": 1, "depth": 2}
    call = as_leaves(random_attention(**options, spread=0.9, dtype=torch.float64))
    leaves = (call.value, call.locations, call.weights)

    def function(value, locations, weights):
        return deform_attention(value, call.spatial_shapes, locations, weights, points=[1, 1])

    assert torch.autograd.gradcheck(
        function, leaves, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(function, leaves)


@pytest.mark.parametrize("wrong", ["output", "value", "locations", "weights"])
def test_a_large_call_is_verified_in_crops(monkeypatch, wrong):
    result = "output" if wrong == "output" else ATTENTION.names.index(wrong)
    monkeypatch.setattr(crops, "WHOLE_CALL_BUDGET", 0)
    deform_compat.patch(backend="portable", verify=True)
    run(as_leaves(random_attention(batch=3)))
    plant(monkeypatch, ATTENTION, "portable", result, lambda tensor: tensor * 1.001)
    with pytest.raises(AssertionError, match="is off by"):
        run(as_leaves(CALL))
