"""``DCN``, the extension that NLSPN carries."""

from deform_compat.extensions.entry_points import dcn
from deform_compat.extensions.entry_points.exposing import expose_all

expose_all(globals(), dcn.BY_NAME)
