"""Stand-ins for the autograd functions that projects put around their extensions.

Importing this file needs ``patch(extensions=True)``.
"""

import _ext
import D3D
import DCN
import DCNv3
import deform_pool_cuda
import deformable_aggregation_ext
import MultiScaleDeformableAttention
from DCNv4 import ext
from torch.autograd import Function

WINDOW = (3, 3, 1, 1, 1, 1, 1, 1)  # The kernel, stride, padding and dilation.


class Dcnv2(Function):
    @staticmethod
    def forward(ctx, input, weight, bias, offset, mask):
        return _ext.dcn_v2_forward(input, weight, bias, offset, mask, *WINDOW, 1)


class Nlspn(Function):
    @staticmethod
    def forward(ctx, input, weight, bias, offset):
        return DCN.deform_conv_forward(input, weight, bias, offset, *WINDOW, 1, 1, 64)


class Volume(Function):
    @staticmethod
    def forward(ctx, input, weight, bias, offset):
        window = (3, 3, 3, 1, 1, 1, 1, 1, 1, 1, 1, 1)
        return D3D.deform_conv_forward(input, weight, bias, offset, *window, 1, 1, 64)


class Dcnv3(Function):
    @staticmethod
    def forward(ctx, input, offset, mask, remove_center):
        return DCNv3.dcnv3_forward(input, offset, mask, *WINDOW, 2, 4, 2.0, 256, remove_center)

    @staticmethod
    def symbolic(g, input, offset, mask, remove_center):
        return g.op("mmdeploy::TRTDCNv3", input, offset, mask)


class DCNv4Function(Function):
    @staticmethod
    def forward(ctx, input, packed, softmax):
        arguments = [input, packed, *WINDOW, 2, 4, 1.0, 256, 0, 8, 128, softmax]
        return ext.dcnv4_forward(*arguments)


class FlashDeformAttnFunction(Function):
    @staticmethod
    def forward(ctx, value, shapes, starts, packed):
        return ext.flash_deform_attn_forward(value, shapes, starts, packed, 64, 3, 8, 128)


class Attention(Function):
    @staticmethod
    def forward(ctx, value, shapes, starts, locations, weights):
        return MultiScaleDeformableAttention.ms_deform_attn_forward(
            value, shapes, starts, locations, weights, 64
        )


class Views(Function):
    @staticmethod
    def forward(ctx, features, shapes, starts, locations, weights):
        return deformable_aggregation_ext.deformable_aggregation_forward(
            features, shapes, starts, locations, weights
        )


class Dcnv2Pooling(Function):
    @staticmethod
    def forward(ctx, input, rois, offset):
        options = (False, 0.5, 2, 2, 2, 2, 2, 0.1)
        output, _ = _ext.dcn_v2_psroi_pooling_forward(input, rois, offset, *options)
        return output


class MmdetPooling(Function):
    @staticmethod
    def forward(ctx, input, rois, offset):
        output = input.new_empty(rois.shape[0], 8, 2, 2)
        count = input.new_empty(rois.shape[0], 8, 2, 2)
        options = (False, 0.5, 8, 1, 2, 2, 3, 0.1)
        deform_pool_cuda.deform_psroi_pooling_cuda_forward(
            input, rois, offset, output, count, *options
        )
        return output / (count + 1)  # So the graph needs both buffers.
