"""One call of attention, as each family of copies takes it."""

from contextlib import contextmanager

import deform_compat
from deform_compat.operators.attention.samples import random_attention

CALL = random_attention()
LEVELS = [tuple(level) for level in CALL.spatial_shapes.tolist()]


def nested(tensor):
    """With one axis for the 3 levels and another for the 4 points."""
    return tensor.unflatten(3, (3, 4))


def usual(call=CALL):
    """The arguments of Deformable-DETR's function."""
    return call.value, LEVELS, nested(call.locations), nested(call.weights)


def _pixels_last(call):
    return call.value.permute(0, 2, 3, 1)


def _with_shapes_in_a_tensor(call):
    return call.value, call.spatial_shapes, nested(call.locations), nested(call.weights)


def _flat_with_shapes_in_lists(call):
    return call.value, [list(level) for level in LEVELS], call.locations, call.weights


def _with_points(call):
    return call.value, LEVELS, call.locations, call.weights, list(call.points)


def _with_points_and_a_layout(call):
    return *_with_points(call), "reshape"


def _with_flat_weights(call):
    return _pixels_last(call), call.spatial_shapes, nested(call.locations), call.weights


def _flat_with_both_shapes(call):
    return _pixels_last(call), call.spatial_shapes, call.locations, call.weights, LEVELS


def _with_pixels_last(call):
    return _pixels_last(call), LEVELS, nested(call.locations), nested(call.weights)


def _by_level(call):
    maps = _pixels_last(call).split([height * width for height, width in LEVELS], dim=3)
    return maps, LEVELS, call.locations, call.weights, list(call.points)


def _for_the_method(call):
    locations, weights = nested(call.locations), nested(call.weights)
    return call.value, call.spatial_shapes, LEVELS, None, locations, weights, 64


# For each kind of copy, the ways in which it takes a call's arguments.
FORMS = {
    "usual": [usual, _with_shapes_in_a_tensor, _flat_with_shapes_in_lists],
    "with_points": [_with_points],
    "rfdetr": [_with_flat_weights, _flat_with_both_shapes],
    "pixels_last": [_with_pixels_last],
    "by_level": [_by_level],
    "either": [_by_level, _with_points_and_a_layout],
    "method": [_for_the_method],
}


@contextmanager
def left_alone():
    """Asserts that no call in the block comes to us."""
    before = deform_compat.stats()
    yield
    assert deform_compat.stats() == before
