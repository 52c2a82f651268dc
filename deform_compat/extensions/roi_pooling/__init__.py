"""Deformable RoI pooling, in pure PyTorch and bounded memory. It has no back ends."""
