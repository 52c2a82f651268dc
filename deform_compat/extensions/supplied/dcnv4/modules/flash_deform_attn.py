"""``DCNv4.modules.flash_deform_attn``."""

from typing import Any

from torch import nn

from deform_compat.extensions.adapters import unsupported


class FlashDeformAttn(nn.Module):
    """Importable, but not supplied."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        raise unsupported("DCNv4.FlashDeformAttn")
