"""The float64 reference, and assertions against it, for your own tests.

``assert_model_matches`` checks a whole model, and ``assert_matches_reference`` checks one call.
Each ``reference_*`` function takes the arguments of one operator, and computes its result in
float64 on the CPU. They are slow and simple, and share no mathematics with any back end.
"""

from deform_compat.testing.functions import assert_matches_reference
from deform_compat.testing.models import assert_model_matches
from deform_compat.testing.references import (
    reference_aggregate,
    reference_attention,
    reference_conv1d,
    reference_conv2d,
    reference_conv3d,
)

__all__ = [
    "assert_matches_reference",
    "assert_model_matches",
    "reference_aggregate",
    "reference_attention",
    "reference_conv1d",
    "reference_conv2d",
    "reference_conv3d",
]

# help() and pickle name a function by its module, so give them the public one.
for _name in __all__:
    globals()[_name].__module__ = __name__
