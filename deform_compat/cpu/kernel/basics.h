// Macros, integer arithmetic and ranges, which all other files use.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include <type_traits>

#define INLINE inline __attribute__((always_inline))
// A hot loop has the registers to itself in a function of its own. Rare code stays out of its way.
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")

using i64 = int64_t;

constexpr int kLineBytes = 64;
template <class T>
constexpr size_t kValuesInLine = kLineBytes / sizeof(T);

INLINE i64 smaller(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 larger(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 divide_up(i64 value, i64 divisor) { return (value + divisor - 1) / divisor; }
INLINE i64 round_up(i64 value, i64 unit) { return divide_up(value, unit) * unit; }

// Rounds a row's length up to an odd number of cache lines. Rows that are an even number of lines
// apart would crowd into a few of the cache's sets.
template <class T>
INLINE i64 odd_lines(i64 length) {
  return round_up(length, kValuesInLine<T>) | kValuesInLine<T>;
}

// The end is not included.
struct Range {
  i64 begin, end;
  i64 size() const { return end - begin; }
};

// One of `parts` nearly equal parts of 0..length.
INLINE Range part_of(i64 length, i64 part, i64 parts) {
  return {length * part / parts, length * (part + 1) / parts};
}

// Calls body with the flag as a compile-time constant, so that it can be a template's argument.
template <class Body>
INLINE void with_flag(bool flag, Body body) {
  if (flag) {
    body(std::true_type{});
  } else {
    body(std::false_type{});
  }
}

template <class To, class From>
INLINE To bits_as(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  __builtin_memcpy(&result, &value, sizeof result);
  return result;
}

// Any address will do, even one past the end of a tensor.
template <class T>
INLINE void prefetch(const void* array, i64 at) {
  constexpr int kForReading = 0, kIntoSecondLevelCache = 2;
  const uintptr_t address = reinterpret_cast<uintptr_t>(array) + at * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address), kForReading, kIntoSecondLevelCache);
}

template <class T>
INLINE void prefetch(const void* array, i64 at, i64 count) {
  for (i64 i = 0; i < count - 1; i += kValuesInLine<T>) prefetch<T>(array, at + i);
  prefetch<T>(array, at + count - 1);
}
