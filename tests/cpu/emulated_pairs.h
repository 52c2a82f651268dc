// An emulator that takes the place of kernel/pairs.h, after the pseudocode in Intel's manual.
#pragma once

#include "storage.h"

inline bool has_quick_pairs() { return true; }

// The instructions take a subnormal for zero.
inline float flushed(uint32_t bits) { return bits_as<float>(bits & 0x7f800000 ? bits : 0); }

NOINLINE inline void add_pair_products(Wide<float>& sum, Wide<float> left, Wide<float> right) {
  for (int lane = 0; lane < kWide<float>; ++lane) {
    const uint32_t left_pair = bits_as<uint32_t>(left[lane]);
    const uint32_t right_pair = bits_as<uint32_t>(right[lane]);
    sum[lane] += flushed(left_pair & 0xffff0000) * flushed(right_pair & 0xffff0000);
    sum[lane] += flushed(left_pair << 16) * flushed(right_pair << 16);
  }
}

template <class V>
inline V rounded_to_pairs(V front, V back) {
  Bfloat16 values[2 * kLanesOf<V>];
  write(values, front);
  write(values + kLanesOf<V>, back);
  V pairs;
  memcpy(&pairs, values, sizeof pairs);
  return pairs;
}
