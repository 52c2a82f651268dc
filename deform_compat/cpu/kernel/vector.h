// Vector types in the compiler's own notation, so that one source serves every instruction set.
// Intrinsics appear only where a compiler would otherwise take several instructions.
#pragma once

#include "basics.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#ifndef VECTOR_BYTES
#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#endif

template <class T, int Lanes>
struct VectorTypes {
  typedef T InRegister __attribute__((vector_size(Lanes * sizeof(T))));
  typedef T InMemory __attribute__((vector_size(Lanes * sizeof(T)), aligned(sizeof(T)), may_alias));
};

template <class T, int Lanes>
using Vector = typename VectorTypes<T, Lanes>::InRegister;
template <class V>
constexpr int kLanesOf = sizeof(V) / sizeof(V{}[0]);

// The lanes of a wide and of a narrow vector. Narrow ones exist because many models have only
// eight channels in an offset group.
template <class T>
constexpr int kWide = VECTOR_BYTES / sizeof(T);
template <class T>
constexpr int kNarrow = (VECTOR_BYTES < 32 ? VECTOR_BYTES : 32) / sizeof(T);

// `Wide<T>{} + x` is the way to put x into every lane. A comparison gives -1 in the lanes where it
// holds and 0 in the others, and `comparison ? a : b` chooses lane by lane.
template <class T>
using Wide = Vector<T, kWide<T>>;
template <class T>
using Narrow = Vector<T, kNarrow<T>>;
// An integer for each lane of a Wide<T>.
template <class T>
using Indices = Vector<int32_t, kWide<T>>;

template <int Lanes, class T>
INLINE Vector<T, Lanes> load(const T* from) {
  return *reinterpret_cast<const typename VectorTypes<T, Lanes>::InMemory*>(from);
}

template <class T>
INLINE Narrow<T> load_narrow(const T* from) {
  return load<kNarrow<T>>(from);
}

template <class T, class V>
INLINE void store(T* to, V value) {
  *reinterpret_cast<typename VectorTypes<T, sizeof(V) / sizeof(T)>::InMemory*>(to) = value;
}

// Converts a comparison's result to the width of lane that can choose among values of type Like.
template <class Like, class Comparison>
INLINE auto as_comparison_of(Comparison comparison) {
  return __builtin_convertvector(comparison, decltype(Like{} < Like{}));
}

// The values must fit an int32_t.
template <class V>
INLINE V floor_of(V value) {
  using T = std::decay_t<decltype(value[0])>;
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4 && sizeof(V) == 64)
    return bits_as<V>(_mm512_floor_ps(bits_as<__m512>(value)));
#endif
#if defined(__AVX2__)
  if constexpr (sizeof(T) == 4 && sizeof(V) == 32)
    return bits_as<V>(_mm256_floor_ps(bits_as<__m256>(value)));
#endif
  const auto integers = __builtin_convertvector(value, Vector<int32_t, kLanesOf<V>>);
  const V truncated = __builtin_convertvector(integers, V);
  return truncated > value ? truncated - 1 : truncated;
}

template <int Lanes>
INLINE Vector<uint32_t, Lanes> zero_extended(Vector<uint16_t, Lanes> bits) {
  using Result = Vector<uint32_t, Lanes>;
#if defined(__AVX512F__)
  if constexpr (Lanes == 16) return bits_as<Result>(_mm512_cvtepu16_epi32(bits_as<__m256i>(bits)));
#endif
#if defined(__AVX2__)
  if constexpr (Lanes == 8) return bits_as<Result>(_mm256_cvtepu16_epi32(bits_as<__m128i>(bits)));
#endif
  return __builtin_convertvector(bits, Result);
}

template <int Lanes>
INLINE Vector<i64, Lanes> sign_extended(Vector<int32_t, Lanes> value) {
  using Result = Vector<i64, Lanes>;
#if defined(__AVX512F__)
  if constexpr (Lanes == 8) return bits_as<Result>(_mm512_cvtepi32_epi64(bits_as<__m256i>(value)));
#endif
#if defined(__AVX2__)
  if constexpr (Lanes == 4) return bits_as<Result>(_mm256_cvtepi32_epi64(bits_as<__m128i>(value)));
#endif
  return __builtin_convertvector(value, Result);
}

// Multiplies 64-bit lanes whose values fit an int32_t, for which x86 has one quick instruction.
template <int Lanes, class V>
INLINE V short_product(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (Lanes == 8)
    return bits_as<V>(_mm512_mul_epi32(bits_as<__m512i>(a), bits_as<__m512i>(b)));
#endif
#if defined(__AVX2__)
  if constexpr (Lanes == 4)
    return bits_as<V>(_mm256_mul_epi32(bits_as<__m256i>(a), bits_as<__m256i>(b)));
#endif
  return a * b;
}
