"""``DCNv4.ext``. Upstream's own Python package may be its parent, so no import is relative."""

from deform_compat.extensions.entry_points import dcnv4
from deform_compat.extensions.entry_points.exposing import expose_all

expose_all(globals(), dcnv4.BY_NAME)
