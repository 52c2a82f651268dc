// Reads and writes tensors of all four dtypes. Arithmetic is in float or double, so `read` and
// `write` convert, where `load` and `store` do not.
#pragma once

#include <string.h>

#include "vector.h"

struct Float16 {
  uint16_t bits;
};
struct Bfloat16 {
  uint16_t bits;
};
enum StorageType : i64 { kArithmeticType, kFloat16, kBfloat16 };

// Calls body with a dummy value of the stored type, from which it can take that type.
template <class T, class Body>
INLINE void with_storage(i64 type, Body body) {
  if constexpr (sizeof(T) == 4) {
    if (type == kFloat16) return body(Float16{});
    if (type == kBfloat16) return body(Bfloat16{});
  }
  body(T{});
}

// A float has 23 bits of fraction and an exponent biased by 127. A Float16 has 10 bits and a bias
// of 15. So its bits lie 13 places lower, and its exponent is 112 less.
constexpr int kFractionBits = 23;
constexpr uint32_t kExponentOne = 1u << kFractionBits;
constexpr uint32_t kBiasDifference = 112 * kExponentOne;
constexpr uint32_t kFloatInfinity = 0x7f800000;

template <int Lanes>
INLINE Vector<float, Lanes> from_float16(Vector<uint16_t, Lanes> half) {
  using Floats = Vector<float, Lanes>;
  using Bits = Vector<uint32_t, Lanes>;
#if defined(__AVX512F__)
  if constexpr (Lanes == 16) return bits_as<Floats>(_mm512_cvtph_ps(bits_as<__m256i>(half)));
#endif
#if defined(__F16C__) && defined(__AVX2__)
  if constexpr (Lanes == 8) return bits_as<Floats>(_mm256_cvtph_ps(bits_as<__m128i>(half)));
#endif
  const Bits bits = zero_extended<Lanes>(half);
  const Bits magnitude = (bits & 0x7fff) << 13;
  const Bits normal = magnitude + kBiasDifference;
  // A subnormal is read with a leading one, which is then taken away.
  const Bits subnormal = bits_as<Bits>(bits_as<Floats>(normal + kExponentOne) - 0x1p-14f);
  const Bits finite = magnitude < kExponentOne ? subnormal : normal;
  const Bits positive = magnitude >= 31 * kExponentOne ? magnitude | kFloatInfinity : finite;
  const Bits sign = bits >> 15 << 31;
  return bits_as<Floats>(positive | sign);
}

// Rounds to the nearest value, and a tie to the even one.
template <int Lanes>
INLINE Vector<uint16_t, Lanes> to_float16(Vector<float, Lanes> value) {
  using Result = Vector<uint16_t, Lanes>;
  using Bits = Vector<uint32_t, Lanes>;
#if defined(__AVX512F__)
  if constexpr (Lanes == 16) return bits_as<Result>(_mm512_cvtps_ph(bits_as<__m512>(value), 0));
#endif
#if defined(__F16C__) && defined(__AVX2__)
  if constexpr (Lanes == 8) return bits_as<Result>(_mm256_cvtps_ph(bits_as<__m256>(value), 0));
#endif
  constexpr uint32_t kHalfInfinity = 0x7c00, kHalfNan = 0x7e00;
  const Bits bits = bits_as<Bits>(value);
  const Bits magnitude = bits & 0x7fffffff;
  const Bits normal = (magnitude - kBiasDifference + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Adding 0.5 leaves a subnormal's digits, rounded, in the lowest bits.
  const Bits subnormal =
      bits_as<Bits>(bits_as<Vector<float, Lanes>>(magnitude) + 0.5f) - 126 * kExponentOne;
  Bits half = magnitude < kBiasDifference + kExponentOne ? subnormal : normal;
  half = magnitude >= kBiasDifference + 31 * kExponentOne ? Bits{} + kHalfInfinity : half;
  half = magnitude > kFloatInfinity ? Bits{} + kHalfNan : half;
  const Bits sign = bits >> 31 << 15;
  return __builtin_convertvector(half | sign, Result);
}

// Rounds to the nearest value, and a tie to the even one. The result is each lane's lower half.
template <class V>
INLINE auto bfloat16_bits(V value) {
  using Bits = Vector<uint32_t, kLanesOf<V>>;
  constexpr uint32_t kBfloat16Nan = 0x7fc0;
  const Bits bits = bits_as<Bits>(value);
  const Bits rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return value != value ? Bits{} + kBfloat16Nan : rounded;
}

template <int Lanes, class S>
INLINE auto read(const S* from) {
  if constexpr (std::is_floating_point_v<S>) {
    return load<Lanes>(from);
  } else if constexpr (std::is_same_v<S, Float16>) {
    return from_float16<Lanes>(load<Lanes>(&from->bits));
  } else {
    return bits_as<Vector<float, Lanes>>(zero_extended<Lanes>(load<Lanes>(&from->bits)) << 16);
  }
}

template <class S, class V>
INLINE void write(S* to, V value) {
  if constexpr (std::is_floating_point_v<S>) {
    store(to, value);
  } else if constexpr (std::is_same_v<S, Float16>) {
    store(&to->bits, to_float16<kLanesOf<V>>(value));
  } else {
    store(&to->bits, __builtin_convertvector(bfloat16_bits(value), Vector<uint16_t, kLanesOf<V>>));
  }
}

// Copies `count` values and adds `plus` to each. The last vector overlaps the one before it.
// For a few values this is quicker than memcpy, even where there is nothing to convert.
// Adding -0 changes no value, so the compiler leaves the default out.
template <class T, int Lanes = kWide<T>, class To, class From>
INLINE void convert(To* to, const From* from, i64 count, T plus = -0.0) {
  if (count < Lanes) {
    if constexpr (Lanes > 1) convert<T, Lanes / 2>(to, from, count, plus);
    return;
  }
  for (i64 at = 0; at < count - Lanes; at += Lanes) write(to + at, read<Lanes>(from + at) + plus);
  write(to + count - Lanes, read<Lanes>(from + count - Lanes) + plus);
}

// A tensor whose dtype is known only at run time.
struct Stored {
  void* data;
  i64 type;  // a StorageType

  // The argument is the dummy value that with_storage gives.
  template <class S>
  INLINE S* as(S) const {
    return static_cast<S*>(data);
  }

  template <class T>
  void read_values(T* to, i64 at, i64 count) const {
    with_storage<T>(type, [&](auto stored) { convert<T>(to, as(stored) + at, count); });
  }

  template <class T>
  void write_values(i64 at, const T* from, i64 count) const {
    with_storage<T>(type, [&](auto stored) { convert<T>(as(stored) + at, from, count); });
  }
};
