"""Pooling and the focal loss on a stand-in device give what they give on the CPU."""

import pytest
import torch

from deform_compat.extensions.supplied import dcn_v2, mmcv_ext
from tests.extensions.test_pooling import ROIS

pytestmark = pytest.mark.stand_in("gadget")


def mmcv_pooling(input, offset, rois):
    output = input.new_empty(4, 3, 2, 2)
    options = (2, 2, 0.5, 0, 0.1)  # The output's size, spatial_scale, sampling_ratio and gamma.
    gradients = torch.zeros_like(input), torch.zeros_like(offset)
    mmcv_ext.deform_roi_pool_forward(input, rois, offset, output, *options)
    mmcv_ext.deform_roi_pool_backward(output, input, rois, offset, *gradients, *options)
    return output, *gradients


def dcnv2_pooling(input, offset, rois):
    leaves = input.requires_grad_(), offset.requires_grad_()
    output = dcn_v2.dcn_v2_pooling(input, rois, offset, 0.5, 2, 3, False, trans_std=0.1)
    return output, *torch.autograd.grad(output.square().sum(), leaves)


def focal_loss(input, offset, rois):
    logits = offset.flatten(1)
    target = rois[:, 0].long()
    weight = input[0, 0, :, 0]
    loss = torch.empty_like(logits)
    grad_logits = torch.empty_like(logits)
    mmcv_ext.sigmoid_focal_loss_forward(logits, target, weight, loss, 2.0, 0.25)
    mmcv_ext.sigmoid_focal_loss_backward(logits, target, weight, grad_logits, 2.0, 0.25)
    return loss, grad_logits


@pytest.mark.parametrize("run", [mmcv_pooling, dcnv2_pooling, focal_loss])
def test_forward_and_backward(run):
    torch.manual_seed(0)
    tensors = torch.randn(2, 3, 8, 11), torch.randn(4, 2, 2, 2), ROIS
    found = run(*[tensor.to("gadget") for tensor in tensors])
    assert {tensor.device.type for tensor in found} == {"gadget"}
    torch.testing.assert_close([tensor.cpu() for tensor in found], list(run(*tensors)))
