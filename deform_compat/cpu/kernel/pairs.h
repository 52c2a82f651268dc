// The instructions of AVX512-BF16, to which each float stands for a pair of bfloat16 values.
// Other builds never call them. tests/cpu/emulated_pairs.h can take this file's place.
#pragma once

#include "storage.h"
#include "system.h"

// In assembly, these need no compiler flag that would let the compiler use them elsewhere.
#if defined(__AVX512F__)
#define PAIRS(...) asm(__VA_ARGS__)
#else
#define PAIRS(...) __builtin_trap()
#endif

// Intel's processors have the instructions too, but multiply faster in float32.
inline bool has_quick_pairs() {
  constexpr uint32_t kStartOfAuthenticAmd = 0x68747541;  // the letters "Auth"
  constexpr uint32_t kAvx512Bf16 = 1 << 5;
  return cpuid(0, 0).ebx == kStartOfAuthenticAmd && (cpuid(7, 1).eax & kAvx512Bf16) != 0;
}

// Adds both products of each lane's two pairs to that lane of the sum.
INLINE void add_pair_products(Wide<float>& sum, Wide<float> left, Wide<float> right) {
  PAIRS("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
}

// The result holds all of front's values in bfloat16, and then back's.
template <class V>
INLINE V rounded_to_pairs(V front, V back) {
  V pairs;
  PAIRS("vcvtne2ps2bf16 %2, %1, %0" : "=v"(pairs) : "v"(back), "v"(front));
  return pairs;
}
