"""``D3D``, the 3-D convolution of D3Dnet and its copies."""

from deform_compat.extensions.entry_points import d3d
from deform_compat.extensions.entry_points.exposing import expose_all

expose_all(globals(), d3d.BY_NAME)
