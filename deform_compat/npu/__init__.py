"""Huawei's kernels for Ascend NPUs. Nothing here imports torch_npu or mx_driving."""
