# mypy: allow-untyped-decorators
"""The matrix products of the convolution. They all sum in float32."""

from __future__ import annotations

import triton
import triton.language as tl

from deform_compat.cuda.kernels.sampling import is_finite

# TF32 lacks the low 13 bits of a float32.
_HALF_OF_TF32_STEP = tl.constexpr(1 << 12)
_TF32_BITS = tl.constexpr(-(1 << 13))


@triton.jit
def _rounded_to_tf32(values: tl.tensor) -> tl.tensor:
    """Rounds to the nearest. The tensor cores just drop the low bits, which shrinks products."""
    bits = (values.to(tl.int32, bitcast=True) + _HALF_OF_TF32_STEP) & _TF32_BITS
    # The carry can turn a NaN's bits into a number's, so NaN is put back.
    is_number = values == values
    return tl.where(is_number, bits.to(tl.float32, bitcast=True), float("nan"))


@triton.jit
def add_product(
    total: tl.tensor, left: tl.tensor, right: tl.tensor, tiling: tl.constexpr
) -> tl.tensor:
    if tiling.tf32:
        left = _rounded_to_tf32(left)
        right = _rounded_to_tf32(right)
    return tl.dot(left, right, total, input_precision="tf32" if tiling.tf32 else "ieee")


@triton.jit
def add_weighted(
    total: tl.tensor, values: tl.tensor, weights: tl.tensor, linked: tl.tensor, tiling: tl.constexpr
) -> tl.tensor:
    """Adds ``values @ weights``. ``linked`` is false for the zeros that are no real weights."""
    if tiling.bundle_channels > tiling.group_channels:
        # The zeros between a bundle's groups would carry NaN and infinity across, so such values
        # are taken out, and a second product finds the sums that they belong to.
        finite = is_finite(values)
        is_spoiler = tl.where(finite, 0.0, 1.0).to(tl.float16)
        spoilers_in_sum = tl.dot(is_spoiler, linked.to(tl.float16))
        # NaN is added, since Triton fails on sm_100 to compile a `where` that picks from the total.
        total += tl.where(spoilers_in_sum > 0, float("nan"), 0.0)
        values = tl.where(finite, values, 0.0).to(values.dtype)
    return add_product(total, values, weights, tiling)
