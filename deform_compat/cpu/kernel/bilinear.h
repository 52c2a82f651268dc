// Where a bilinear sample lies, and its derivatives, for all operators.
#pragma once

#include "storage.h"

// For values that fit an integer.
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
  const V truncated =
      __builtin_convertvector(__builtin_convertvector(value, Vector<int32_t, kLanes<V>>), V);
  return truncated > value ? truncated - 1 : truncated;
}

// A comparison's result, in lanes of the width that selects among `Like`.
template <class Like, class Mask>
INLINE auto as_mask_of(Mask mask) {
  return __builtin_convertvector(mask, decltype(Like{} < Like{}));
}

// One coordinate of some samples. No float holds a position, so a large image loses no precision.
template <class V>
struct Coordinate {
  using Integers = Vector<int32_t, kLanes<V>>;
  Integers pixel;  // at or before the sample
  V rest;

  // A NaN or huge offset lands before any image.
  INLINE Coordinate(Integers start, V offset) {
    const V far = V{} + (1 << 30);
    offset = ((offset > -far) & (offset < far)) ? offset : -far;
    const V whole = floor_of(offset);
    pixel = start + __builtin_convertvector(whole, Integers), rest = offset - whole;
  }

  INLINE Integers reaches(Integers length) const { return (pixel >= -1) & (pixel < length); }
  INLINE Integers on_edge() const { return (pixel == -1) & as_mask_of<Integers>(rest == 0); }
};

// The dot products of a sample's gradient with the four terms of
//   value = a + right * b + down * c + right * down * d,
// from which its other gradients follow. Subtracting first keeps flat images exact.
template <class T, int N>
struct Dots {
  using V = Vector<T, N>;
  V terms[4] = {};

  INLINE void add(V grad, V top_left, V top_right, V bottom_left, V bottom_right) {
    const V across = top_right - top_left;
    terms[0] += grad * top_left;
    terms[1] += grad * across;
    terms[2] += grad * (bottom_left - top_left);
    terms[3] += grad * (bottom_right - bottom_left - across);
  }
};

// For a block of samples, from their Dots: the gradient's product with each slope and the value.
template <class T>
struct Slopes {
  Block<T> y, x, value;

  INLINE Slopes(const T* dots, Block<T> down, Block<T> right) {
    Block<T> sums[4], even[2], odd[2];
    UNROLL for (int i = 0; i < 4; ++i)
      sums[i] = load_block(dots + i * kBlock<T>);
    UNROLL for (int i = 0; i < 2; ++i) {
      even[i] = shuffle<Alternate<0>>(sums[2 * i], sums[2 * i + 1]);
      odd[i] = shuffle<Alternate<1>>(sums[2 * i], sums[2 * i + 1]);
    }
    const Block<T> a = shuffle<Alternate<0>>(even[0], even[1]);
    const Block<T> b = shuffle<Alternate<0>>(odd[0], odd[1]);
    const Block<T> c = shuffle<Alternate<1>>(even[0], even[1]);
    const Block<T> d = shuffle<Alternate<1>>(odd[0], odd[1]);
    y = c + right * d, x = b + down * d, value = a + right * b + down * y;
  }
};
