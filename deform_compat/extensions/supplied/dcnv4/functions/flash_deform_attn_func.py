"""``DCNv4.functions.flash_deform_attn_func``."""

from deform_compat.extensions.adapters import refusing


class FlashDeformAttnFunction:
    """Importable, but not supplied."""

    apply = staticmethod(refusing("DCNv4.FlashDeformAttnFunction"))
