"""One call of attention, as each family of copies takes it."""

from contextlib import contextmanager

import deform_compat
from deform_compat.operators.attention.samples import random_attention

CALL = random_attention()
LEVELS = [tuple(level) for level in CALL.spatial_shapes.tolist()]


def nested(tensor):
    return tensor.unflatten(3, (3, 4))


def usual(call=CALL):
    return call.value, LEVELS, nested(call.locations), nested(call.weights)


FORMS = {
    "usual": [
        usual,
        lambda c: (c.value, c.spatial_shapes, nested(c.locations), nested(c.weights)),
        lambda c: (c.value, [list(level) for level in LEVELS], c.locations, c.weights),
    ],
    "with_points": [lambda c: (c.value, LEVELS, c.locations, c.weights, list(c.points))],
    "rfdetr": [
        lambda c: (c.value.permute(0, 2, 3, 1), c.spatial_shapes, nested(c.locations), c.weights),
        lambda c: (c.value.permute(0, 2, 3, 1), c.spatial_shapes, c.locations, c.weights, LEVELS),
    ],
    "pixels_last": [lambda c: (c.value.permute(0, 2, 3, 1), *usual(c)[1:])],
    "by_level": [
        lambda c: (
            c.value.permute(0, 2, 3, 1).split([63, 20, 6], 3),
            *FORMS["with_points"][0](c)[1:],
        )
    ],
    "either": [
        lambda c: FORMS["by_level"][0](c),
        lambda c: (*FORMS["with_points"][0](c), "reshape"),
    ],
    "method": [
        lambda c: (c.value, c.spatial_shapes, LEVELS, None, *usual(c)[2:], 64),
    ],
}


@contextmanager
def left_alone():
    before = deform_compat.stats()
    yield
    assert deform_compat.stats() == before
