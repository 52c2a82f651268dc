"""torchvision's own kernels, with the same bits as unpatched code.

conv.py             The back end: when it declines, and how it keeps bad offsets from the kernel.
kernels.py          What each device's kernel can index.
widened.py          Half types on the float32 kernel.
torchvision_op.py   The operator's arguments, and the way to its own kernels behind the patch.
interop.py          What graphs, autograd and autocast need in order to match torchvision.
scriptable.py       What ``torch.jit.script`` compiles in place of our function.
"""
