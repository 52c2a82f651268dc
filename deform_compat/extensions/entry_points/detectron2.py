"""What detectron2's ``_C`` binds beside its convolution."""

from deform_compat.extensions.entry_points.facts import Table

BY_NAME: Table = {}
