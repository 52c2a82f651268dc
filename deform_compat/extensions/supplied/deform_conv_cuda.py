"""``deform_conv_cuda`` of mmdet 1.x and the first EDVR: mmcv's five calls under older names."""

from deform_compat.extensions.adapters import define
from deform_compat.extensions.convolution import BUFFERED

define(
    globals(),
    deform_conv_forward_cuda=BUFFERED["deform_conv_forward"],
    deform_conv_backward_input_cuda=BUFFERED["deform_conv_backward_input"],
    deform_conv_backward_parameters_cuda=BUFFERED["deform_conv_backward_parameters"],
    modulated_deform_conv_cuda_forward=BUFFERED["modulated_deform_conv_forward"],
    modulated_deform_conv_cuda_backward=BUFFERED["modulated_deform_conv_backward"],
)
