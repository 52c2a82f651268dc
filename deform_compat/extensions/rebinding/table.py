"""The functions that are rebound. Arming imports neither their packages nor torch."""

import sys
from contextlib import ExitStack

from deform_compat.startup.import_hook import whenever_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    # The end of a module's name, the function in it, and its adapter: a module here and a name.
    Row = tuple[str, str, str]


def _transformers(function: str, adapter: str, models: str) -> "list[Row]":
    return [(f"transformers.models.{m}.modeling_{m}", function, adapter) for m in models.split()]


_FALLBACK, _CORE = "multi_scale_deformable_attn_pytorch", "ms_deform_attn_core_pytorch"

# PyTorch copies of deformable attention.
FAST: "list[Row]" = [
    *_transformers(
        "MultiScaleDeformableAttention.forward",
        "attention.method",
        "deformable_detr grounding_dino mm_grounding_dino rt_detr rf_detr lw_detr omdet_turbo "
        "pp_doclayout_v2 pp_doclayout_v3 pp_doclayout_v4",
    ),
    *_transformers("multi_scale_deformable_attention", "attention.usual", "mask2former oneformer"),
    *_transformers(
        "multi_scale_deformable_attention_v2", "attention.with_points", "rt_detr_v2 d_fine deimv2"
    ),
    ("mmcv.ops.multi_scale_deform_attn", _FALLBACK, "attention.usual"),
    ("groundingdino.models.GroundingDINO.ms_deform_attn", _FALLBACK, "attention.usual"),
    ("detrex.layers.multi_scale_deform_attn", _FALLBACK, "attention.usual"),
    ("dinov3.eval.segmentation.models.utils.ms_deform_attn", _CORE, "attention.usual"),
    ("ultralytics.nn.modules.utils", _FALLBACK, "attention.usual"),
    ("rfdetr.models.ops.functions.ms_deform_attn_func", _CORE, "attention.rfdetr"),
]

# Functions that refuse a tensor off CUDA before they reach their extension.
EXTENSIONS: "list[Row]" = [
    ("dcn.deform_conv", "deform_conv", "convolution.plain"),  # BasicSR, EDVR, mmdet 1.x
    ("dcn.deform_conv", "modulated_deform_conv", "convolution.modulated"),
    ("detectron2.layers.deform_conv", "deform_conv", "convolution.detectron2_plain"),
    ("detectron2.layers.deform_conv", "modulated_deform_conv", "convolution.modulated"),
]


def arm_for_fast() -> "Callable[[], None]":
    return _arm(FAST)


def arm_for_extensions() -> "Callable[[], None]":
    return _arm(EXTENSIONS)


def _arm(rows: "list[Row]") -> "Callable[[], None]":
    """Rebinds in the modules that are loaded, and in the others as they load. Returns the undo."""
    swaps = ExitStack()

    def rebind(module: str) -> None:
        from deform_compat.extensions.rebinding import swap

        for ending, function, adapter in rows:
            if f".{module}".endswith(f".{ending}"):
                swap.rebind(sys.modules[module], function, adapter, swaps)

    cancel = whenever_imported({row[0] for row in rows}, rebind)

    def disarm() -> None:
        cancel()
        swaps.close()

    return disarm
