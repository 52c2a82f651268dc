// Tensors in any of the four dtypes. Arithmetic is in float or double, and these convert.
#pragma once

#include <string.h>

#include <type_traits>

#include "vector.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

struct Float16 {
  uint16_t bits;
};
struct Bfloat16 {
  uint16_t bits;
};
enum StorageType : i64 { kFull, kFloat16, kBfloat16 };  // kFull: the type of the arithmetic

// Calls body with the flag as a constant.
template <class Body>
INLINE void with_flag(bool flag, Body body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

// Calls body with a value of the type.
template <class T, class Body>
INLINE void with_storage(i64 type, Body body) {
  if constexpr (sizeof(T) == 4) {
    if (type == kFloat16) return body(Float16{});
    if (type == kBfloat16) return body(Bfloat16{});
  }
  body(T{});
}

template <class To, class From>
INLINE To bits_as(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  __builtin_memcpy(&result, &value, sizeof result);
  return result;
}

template <int N>
INLINE Vector<uint32_t, N> widened(Vector<uint16_t, N> bits) {
  using Result = Vector<uint32_t, N>;
#if defined(__AVX512F__)  // GCC would take three steps
  if constexpr (N == 16) return bits_as<Result>(_mm512_cvtepu16_epi32(bits_as<__m256i>(bits)));
#endif
#if defined(__AVX2__)
  if constexpr (N == 8) return bits_as<Result>(_mm256_cvtepu16_epi32(bits_as<__m128i>(bits)));
#endif
  return __builtin_convertvector(bits, Result);
}

template <int N>
INLINE Vector<i64, N> sign_extended(Vector<int32_t, N> value) {
#if defined(__AVX512F__)
  if constexpr (N == 8)
    return bits_as<Vector<i64, N>>(_mm512_cvtepi32_epi64(bits_as<__m256i>(value)));
#endif
#if defined(__AVX2__)
  if constexpr (N == 4)
    return bits_as<Vector<i64, N>>(_mm256_cvtepi32_epi64(bits_as<__m128i>(value)));
#endif
  return __builtin_convertvector(value, Vector<i64, N>);
}

// Of factors that fit a signed 32 bits, which x86 multiplies in one step.
template <int N, class V>
INLINE V short_product(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (N == 8)
    return bits_as<V>(_mm512_mul_epi32(bits_as<__m512i>(a), bits_as<__m512i>(b)));
#endif
#if defined(__AVX2__)
  if constexpr (N == 4)
    return bits_as<V>(_mm256_mul_epi32(bits_as<__m256i>(a), bits_as<__m256i>(b)));
#endif
  return a * b;
}

template <int N>
INLINE Vector<float, N> from_float16(Vector<uint16_t, N> half) {
  using Floats = Vector<float, N>;
  using Bits = Vector<uint32_t, N>;
#if defined(__AVX512F__)
  if constexpr (N == 16) return bits_as<Floats>(_mm512_cvtph_ps(bits_as<__m256i>(half)));
#endif
#if defined(__F16C__) && defined(__AVX2__)
  if constexpr (N == 8) return bits_as<Floats>(_mm256_cvtph_ps(bits_as<__m128i>(half)));
#endif
  const Bits wide = widened<N>(half), size = (wide & 0x7fff) << 13;
  const Bits normal = size + (112u << 23);
  // A subnormal is read with a leading one, which is then taken away.
  const Bits subnormal = bits_as<Bits>(bits_as<Floats>(normal + (1u << 23)) - 0x1p-14f);
  const Bits finite = size < (1u << 23) ? subnormal : normal;
  return bits_as<Floats>((size >= (31u << 23) ? size | 0x7f800000 : finite) | (wide >> 15 << 31));
}

// Both round to the nearest, and a tie to the even one.
template <int N>
INLINE Vector<uint16_t, N> to_float16(Vector<float, N> value) {
  using Result = Vector<uint16_t, N>;
  using Bits = Vector<uint32_t, N>;
#if defined(__AVX512F__)
  if constexpr (N == 16) return bits_as<Result>(_mm512_cvtps_ph(bits_as<__m512>(value), 0));
#endif
#if defined(__F16C__) && defined(__AVX2__)
  if constexpr (N == 8) return bits_as<Result>(_mm256_cvtps_ph(bits_as<__m256>(value), 0));
#endif
  const Bits bits = bits_as<Bits>(value), size = bits & 0x7fffffff;
  const Bits normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  // Adding a half leaves the subnormal's digits, rounded, in the lowest bits.
  const Bits subnormal = bits_as<Bits>(bits_as<Vector<float, N>>(size) + 0.5f) - (126u << 23);
  Bits half = size < (113u << 23) ? subnormal : normal;
  half = size >= (143u << 23) ? Bits{} + 0x7c00 : half;
  half = size > 0x7f800000 ? Bits{} + 0x7e00 : half;
  return __builtin_convertvector(half | (bits >> 31 << 15), Result);
}

template <class V>
INLINE auto bfloat16_bits(V value) {
  using Bits = Vector<uint32_t, kLanes<V>>;
  const Bits bits = bits_as<Bits>(value), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return value != value ? Bits{} + 0x7fc0 : rounded;
}

template <int N, class S>
INLINE auto read(const S* from) {
  if constexpr (std::is_floating_point_v<S>) {
    return load<N>(from);
  } else if constexpr (std::is_same_v<S, Float16>) {
    return from_float16<N>(load<N>(&from->bits));
  } else {
    return bits_as<Vector<float, N>>(widened<N>(load<N>(&from->bits)) << 16);
  }
}

template <class S, class V>
INLINE void write(S* to, V value) {
  if constexpr (std::is_floating_point_v<S>) {
    store(to, value);
  } else if constexpr (std::is_same_v<S, Float16>) {
    store(&to->bits, to_float16<kLanes<V>>(value));
  } else {
    store(&to->bits, __builtin_convertvector(bfloat16_bits(value), Vector<uint16_t, kLanes<V>>));
  }
}

// A short run, for which a call of memcpy costs more than the copy. T is the arithmetic's type.
// Adding -0 changes nothing, so the compiler leaves that out.
template <class T, int N = kWide<T>, class To, class From>
INLINE void convert(To* to, const From* from, i64 count, T plus = -0.0) {
  if (count < N) {
    if constexpr (N > 1) convert<T, N / 2>(to, from, count, plus);
    return;
  }
  for (i64 i = 0; i < count - N; i += N) write(to + i, read<N>(from + i) + plus);
  write(to + count - N, read<N>(from + count - N) + plus);
}

// A tensor whose dtype is known at run time.
struct Stored {
  void* data;
  i64 type;

  template <class T>
  void read_run(T* to, i64 at, i64 count) const {
    with_storage<T>(type, [&](auto s) { convert<T>(to, as(s) + at, count); });
  }

  template <class T>
  void write_run(i64 at, const T* from, i64 count) const {
    with_storage<T>(type, [&](auto s) { convert<T>(as(s) + at, from, count); });
  }

  template <class S>
  INLINE S* as(S) const {
    return static_cast<S*>(data);
  }
};
