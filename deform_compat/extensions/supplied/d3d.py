"""``D3D``, the 3-D convolution of D3Dnet and its copies."""

from deform_compat.extensions import convolution
from deform_compat.extensions.adapters import define

define(globals(), **convolution.D3D)
