"""torchvision's own kernels, with the same bits as unpatched code."""
