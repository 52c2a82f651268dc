"""Deformable RoI pooling, in plain PyTorch and bounded memory. It has no back ends."""
