"""Whether torch_npu may round float32 products, to HF32 or to float16. Each keeps 10 or 11 bits.

This follows ``get_cube_math_type_with_passthrough`` in op-plugin and ``GetCubeMathType`` in
torch_npu. Older releases lack some of the settings, which then have their defaults.
"""

import sys
from operator import attrgetter
from typing import Any

import torch

_ROUNDING_MATH_TYPES = ("ALLOW_FP32_DOWN_PRECISION", "USE_FP16", "USE_HF32")
_FIRST_CHIP_WITH_FLOAT32 = 220  # Ascend910B1, in torch_npu's numbering


def reduces_matmul() -> bool:
    by_switches = bool(_setting("matmul.allow_hf32", False)) or _allows_float16()
    math_type = _setting("matmul.cube_math_type", None)
    if math_type is None:
        return by_switches
    if math_type.name in _ROUNDING_MATH_TYPES:
        return True
    # It overrides the switches, except in operators that are compiled as they run.
    is_precompiled = _setting("is_jit_compile_false", lambda: True)
    return by_switches and not is_precompiled()


def reduces_convolution() -> bool:
    """``cube_math_type`` does not reach convolutions."""
    return bool(_setting("conv.allow_hf32", True)) or _allows_float16()


def _allows_float16() -> bool:
    """``torch.npu.set_option`` can change the chip's default, and has no public reverse."""
    extension = getattr(sys.modules.get("torch_npu"), "_C", None)
    mode = getattr(extension, "_npu_getOption", lambda _: None)("ACL_PRECISION_MODE")
    if mode in (b"allow_fp32_to_fp16", b"must_keep_origin_dtype"):
        return bool(mode == b"allow_fp32_to_fp16")
    chip = _setting("utils.get_soc_version", lambda: _FIRST_CHIP_WITH_FLOAT32)
    return bool(chip() < _FIRST_CHIP_WITH_FLOAT32)


def _setting(path: str, default: Any) -> Any:
    try:
        return attrgetter(f"npu.{path}")(torch)
    except AttributeError:
        return default
