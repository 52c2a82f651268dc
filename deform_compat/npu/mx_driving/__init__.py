"""The fused kernels of Huawei's Driving SDK.

Importing mx_driving rewires torch (``is_cuda`` comes to mean ``is_npu``, for one), so it is used
only if the program has imported it.
"""
