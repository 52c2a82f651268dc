// PTX's types, such as `s32` or `f16x2`, and how their values lie in a register.
#pragma once

#include <immintrin.h>

#include <cmath>
#include <limits>
#include <map>

#include "../basics.h"

using Integer = __int128;  // It holds any signed or unsigned value of a register.

inline float float_of(Bits bits) { return read_as<float>(&bits); }

// A GPU gives one NaN for all, whose every bit but the sign is set.
inline Bits bits_of(float value) {
  return std::isnan(value) ? 0x7fffffff : read_as<uint32_t>(&value);
}

inline float without_subnormals(float value) {
  const bool is_subnormal = std::fabs(value) < std::numeric_limits<float>::min();
  return is_subnormal ? std::copysign(0.0f, value) : value;
}

struct Type {
  enum Kind { kUnsigned, kSigned, kFloat32, kTf32, kFloat16, kBfloat16 };

  Kind kind;
  int width;         // of one element, in bits
  int elements = 1;  // A type like `f16x2` packs two into a register.

  bool is_float() const { return kind != kUnsigned && kind != kSigned; }
  int bytes() const { return width * elements / 8; }
  Bits element(Bits bits, int number) const { return bit_field(bits, number * width, width); }

  Integer integer(Bits bits) const {
    const int unused = 64 - width;
    if (kind == kSigned) return static_cast<int64_t>(bits << unused) >> unused;
    return bits << unused >> unused;
  }

  float real(Bits bits) const {
    constexpr Bits kTf32Bits = 0xffffe000;  // The tensor cores drop the other 13 without rounding.
    if (kind == kFloat16) return _cvtsh_ss(bits);
    if (kind == kBfloat16) return float_of(bits << 16);
    return float_of(kind == kTf32 ? bits & kTf32Bits : bits);
  }

  // To the nearest value of this type, which is not TF32. A tie goes to the even one.
  Bits rounded(float value) const {
    constexpr Bits kHalfNan = 0x7fff;
    if (kind == kFloat32) return bits_of(value);
    if (std::isnan(value)) return kHalfNan;
    if (kind == kFloat16) return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
    const Bits bits = bits_of(value);
    const Bits is_odd = bit_field(bits, 16, 1);
    return (bits + 0x7fff + is_odd) >> 16;
  }
};

inline const std::map<std::string, Type> kTypes = {
    {"pred", {Type::kUnsigned, 1}},     {"b8", {Type::kUnsigned, 8}},
    {"b16", {Type::kUnsigned, 16}},     {"b32", {Type::kUnsigned, 32}},
    {"b64", {Type::kUnsigned, 64}},     {"u8", {Type::kUnsigned, 8}},
    {"u16", {Type::kUnsigned, 16}},     {"u32", {Type::kUnsigned, 32}},
    {"u64", {Type::kUnsigned, 64}},     {"s8", {Type::kSigned, 8}},
    {"s16", {Type::kSigned, 16}},       {"s32", {Type::kSigned, 32}},
    {"s64", {Type::kSigned, 64}},       {"f32", {Type::kFloat32, 32}},
    {"f32x2", {Type::kFloat32, 32, 2}}, {"tf32", {Type::kTf32, 32}},
    {"f16", {Type::kFloat16, 16}},      {"f16x2", {Type::kFloat16, 16, 2}},
    {"bf16", {Type::kBfloat16, 16}},    {"bf16x2", {Type::kBfloat16, 16, 2}},
};
