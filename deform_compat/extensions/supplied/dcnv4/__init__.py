"""``DCNv4``, the package behind FlashInternImage.

Imports within it are relative, so that its modules get upstream's names.
"""

from . import ext
from .functions import DCNv4Function, FlashDeformAttnFunction
from .modules import DCNv4, FlashDeformAttn

__all__ = ["DCNv4", "DCNv4Function", "FlashDeformAttn", "FlashDeformAttnFunction", "ext"]
