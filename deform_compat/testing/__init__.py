"""The float64 reference, and assertions against it, for your own tests."""

from deform_compat.dispatch import functions as _public
from deform_compat.testing.functions import assert_matches_reference as assert_matches_reference
from deform_compat.testing.functions import reference_of as _reference_of
from deform_compat.testing.models import assert_model_matches as assert_model_matches

reference_conv1d = _reference_of(_public.deform_conv1d)
reference_conv2d = _reference_of(_public.deform_conv2d)
reference_conv3d = _reference_of(_public.deform_conv3d)
reference_aggregate = _reference_of(_public.deform_aggregate)
reference_attention = _reference_of(_public.deform_attention)
