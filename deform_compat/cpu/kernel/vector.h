// Vector types in the compiler's own notation, so that one source serves every instruction set.
#pragma once

#include <stdint.h>

#include <initializer_list>
#include <utility>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

using i64 = int64_t;

#ifndef VECTOR_BYTES
#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#endif

template <class T, int N>
struct Lanes {
  typedef T Vector __attribute__((vector_size(N * sizeof(T))));
  typedef T InMemory __attribute__((vector_size(N * sizeof(T)), aligned(sizeof(T)), may_alias));
};

template <class T, int N>
using Vector = typename Lanes<T, N>::Vector;
template <class V>
constexpr int kLanes = sizeof(V) / sizeof(V{}[0]);

// Channels that do not fill the widest vector go in blocks of at most 32 bytes, since many models
// have only eight in an offset group.
template <class T>
constexpr int kWide = VECTOR_BYTES / sizeof(T);
template <class T>
constexpr int kBlock = (VECTOR_BYTES < 32 ? VECTOR_BYTES : 32) / sizeof(T);

template <class T>
using Wide = Vector<T, kWide<T>>;
template <class T>
using Block = Vector<T, kBlock<T>>;
template <class T>
using Indices = Vector<int32_t, kWide<T>>;

template <int N, class T>
INLINE Vector<T, N> load(const T* from) {
  return *reinterpret_cast<const typename Lanes<T, N>::InMemory*>(from);
}

template <class T>
INLINE Block<T> load_block(const T* from) {
  return load<kBlock<T>>(from);
}

template <class T, class V>
INLINE void store(T* to, V value) {
  *reinterpret_cast<typename Lanes<T, sizeof(V) / sizeof(T)>::InMemory*>(to) = value;
}

INLINE i64 smaller(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 larger(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 divide_up(i64 value, i64 step) { return (value + step - 1) / step; }
INLINE i64 round_up(i64 value, i64 step) { return divide_up(value, step) * step; }

// Any address will do, even one past the end of a tensor.
template <class T>
INLINE void prefetch(const void* array, i64 at) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(array) + at * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

template <class T>
INLINE void prefetch(const void* array, i64 at, i64 count) {
  for (i64 i = 0; i < count - 1; i += 64 / sizeof(T)) prefetch<T>(array, at + i);
  prefetch<T>(array, at + count - 1);
}

// Lane i of the result is lane Pattern::source(i, n) of a and b laid end to end.
template <class Pattern, class V, int... I>
INLINE V shuffle(V a, V b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pattern::source(I, sizeof...(I))...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pattern::source(I, sizeof...(I))...});
#endif
}

template <class Pattern, class V>
INLINE V shuffle(V a, V b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])>());
}

// Interleaves the lower (Half = 0) or upper halves of each run of Run lanes, Unit lanes at a time.
template <int Run, int Half, int Unit = 1>
struct Zip {
  static constexpr int source(int i, int n) {
    return i / Run * Run + Half * Run / 2 + i % Run / (2 * Unit) * Unit + i % Unit +
           i / Unit % 2 * n;
  }
};

// The even or odd lanes of a, then those of b.
template <int Odd>
struct Alternate {
  static constexpr int source(int i, int) { return 2 * i + Odd; }
};

// Transposes each Run x Run square of Run rows, if its Unit x Unit squares are done already.
template <int Run, int Unit = 1, class V>
INLINE void transpose_runs(V* rows) {
  UNROLL for (int round = Unit; round < Run; round *= 2) {
    V mixed[Run];
    UNROLL for (int i = 0; i < Run / 2; ++i) {
      mixed[i + i / Unit * Unit] = shuffle<Zip<Run, 0, Unit>>(rows[i], rows[i + Run / 2]);
      mixed[i + i / Unit * Unit + Unit] = shuffle<Zip<Run, 1, Unit>>(rows[i], rows[i + Run / 2]);
    }
    UNROLL for (int i = 0; i < Run; ++i)
      rows[i] = mixed[i];
  }
}

// Shuffles within 16 bytes are the cheap ones.
template <class V, int N>
INLINE void transpose(V (&rows)[N]) {
  constexpr int run = 16 * N / sizeof(V);
  UNROLL for (int first = 0; first < N; first += run)
    transpose_runs<run>(rows + first);
  if constexpr (N > run) transpose_runs<N, run>(rows);
}

template <class T, int N>
INLINE Vector<T, N / 2> sum_of_halves(Vector<T, N> whole) {
  Vector<T, N / 2> halves[2];
  __builtin_memcpy(halves, &whole, sizeof whole);
  return halves[0] + halves[1];
}

// Adds the sum of the lanes of each of four vectors to sums[0..3].
template <class T, int N>
INLINE void add_lane_sums(const Vector<T, N> (&four)[4], T* sums) {
  if constexpr (N * sizeof(T) > 32) {
    Vector<T, N / 2> folded[4];
    UNROLL for (int i = 0; i < 4; ++i)
      folded[i] = sum_of_halves<T, N>(four[i]);
    add_lane_sums<T, N / 2>(folded, sums);
  } else if constexpr (N >= 4) {
    const auto zip = [](auto a, auto b) {
      return shuffle<Zip<4, 0>>(a, b) + shuffle<Zip<4, 1>>(a, b);
    };
    const Vector<T, N> front = zip(four[0], four[1]), back = zip(four[2], four[3]);
    const auto total = shuffle<Zip<4, 0, 2>>(front, back) + shuffle<Zip<4, 1, 2>>(front, back);
    if constexpr (N == 4) {
      store(sums, load<4>(sums) + total);
    } else {
      store(sums, load<4>(sums) + sum_of_halves<T, N>(total));
    }
  } else {
    UNROLL for (int i = 0; i < 4; ++i)
      sums[i] += N == 1 ? four[i][0] : four[i][0] + four[i][N - 1];
  }
}
