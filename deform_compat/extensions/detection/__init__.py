"""What a detector needs around its deformable layers. None of it is routed, counted or verified.

suppression.py        NMS, on torchvision's kernel.
soft_suppression.py   Soft-NMS, in NumPy.
regions.py            RoIAlign and RoIPool, on torchvision's kernels.
roi_maxima.py         OpenMMLab's own RoIPool, and its RoIAlign that takes a maximum.
focal_loss.py         The sigmoid focal loss, in PyTorch.
devices.py            Takes tensors to where torchvision has a kernel for them.
"""
