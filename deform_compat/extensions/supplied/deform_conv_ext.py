"""``deform_conv_ext`` of BasicSR and EDVR: mmcv's five calls."""

from deform_compat.extensions.adapters import define
from deform_compat.extensions.convolution import BUFFERED

define(globals(), **BUFFERED)
