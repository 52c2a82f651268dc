"""Whether torch_npu may round float32 products, to HF32 or to float16. Each keeps 10 or 11 bits.

This follows ``get_cube_math_type_with_passthrough`` in op-plugin and ``GetCubeMathType`` in
torch_npu. Older releases lack some of the settings, which then have their defaults.
"""

from __future__ import annotations

import sys
from operator import attrgetter
from typing import Any

import torch

_ROUNDING_MATH_TYPES = ("ALLOW_FP32_DOWN_PRECISION", "USE_FP16", "USE_HF32")
_FIRST_CHIP_WITH_FLOAT32 = 220  # This is Ascend910B1, in torch_npu's numbering.


def reduces_matmul() -> bool:
    allows_hf32 = bool(_setting("matmul.allow_hf32", default=False))
    switches_allow_it = allows_hf32 or _allows_float16()
    math_type = _setting("matmul.cube_math_type", default=None)
    if math_type is None:
        return switches_allow_it
    if math_type.name in _ROUNDING_MATH_TYPES:
        return True
    # An exact math type overrides the switches, except in operators that are compiled as they run.
    return switches_allow_it and _compiles_as_it_runs()


def reduces_convolution() -> bool:
    """``cube_math_type`` does not reach convolutions."""
    allows_hf32 = bool(_setting("conv.allow_hf32", default=True))
    return allows_hf32 or _allows_float16()


def _compiles_as_it_runs() -> bool:
    is_precompiled = _setting("is_jit_compile_false", default=None)
    return is_precompiled is not None and not is_precompiled()


def _allows_float16() -> bool:
    mode = _precision_mode()
    if mode == b"allow_fp32_to_fp16":
        return True
    if mode == b"must_keep_origin_dtype":
        return False
    # By default, only the chips that have no float32 products use float16.
    chip_number = _setting("utils.get_soc_version", default=None)
    return chip_number is not None and chip_number() < _FIRST_CHIP_WITH_FLOAT32


def _precision_mode() -> bytes | None:
    """What the program has set with ``torch.npu.set_option``. No public function reads it back."""
    extension = getattr(sys.modules.get("torch_npu"), "_C", None)
    get_option = getattr(extension, "_npu_getOption", None)
    return None if get_option is None else get_option("ACL_PRECISION_MODE")


def _setting(path: str, default: object) -> Any:
    """The attribute of ``torch.npu`` at this dotted path, which is torch_npu's and has no type."""
    try:
        return attrgetter(f"npu.{path}")(torch)
    except AttributeError:
        return default
