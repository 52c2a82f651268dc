// Moves values between the lanes of vectors: shuffles, transposes and sums of lanes.
#pragma once

#include <utility>

#include "vector.h"

template <class Pattern, class V, int... Lane>
INLINE V shuffle(V a, V b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pattern::source(Lane, sizeof...(Lane))...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pattern::source(Lane, sizeof...(Lane))...});
#endif
}

// Each lane of the result is lane Pattern::source(lane, lanes) of a and b laid end to end.
template <class Pattern, class V>
INLINE V shuffle(V a, V b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, kLanesOf<V>>());
}

// Within every Period lanes, interleaves the lower (Half = 0) or upper halves of a and b, Unit
// lanes at a time. Zip<4, 0> gives a0 b0 a1 b1, and Zip<4, 1, 2> gives a2 a3 b2 b3.
template <int Period, int Half, int Unit = 1>
struct Zip {
  static constexpr int source(int lane, int lanes) {
    const int half_start = lane / Period * Period + Half * Period / 2;
    const int within_half = lane % Period / (2 * Unit) * Unit + lane % Unit;
    const bool is_from_b = lane / Unit % 2 == 1;
    return (is_from_b ? lanes : 0) + half_start + within_half;
  }
};

// The even lanes of a, and then those of b.
struct EvenLanes {
  static constexpr int source(int lane, int) { return 2 * lane; }
};

struct OddLanes {
  static constexpr int source(int lane, int) { return 2 * lane + 1; }
};

// Sees Side rows as squares of Side x Side values, and transposes each square. The smaller squares
// of Unit x Unit values must have been transposed already.
template <int Side, int Unit = 1, class V>
INLINE void transpose_squares(V* rows) {
  UNROLL for (int done = Unit; done < Side; done *= 2) {
    V mixed[Side];
    UNROLL for (int row = 0; row < Side / 2; ++row) {
      const int to = row + row / Unit * Unit;
      mixed[to] = shuffle<Zip<Side, 0, Unit>>(rows[row], rows[row + Side / 2]);
      mixed[to + Unit] = shuffle<Zip<Side, 1, Unit>>(rows[row], rows[row + Side / 2]);
    }
    UNROLL for (int row = 0; row < Side; ++row)
      rows[row] = mixed[row];
  }
}

// Squares of 16 bytes a side go first, since shuffles within 16 bytes are the cheap ones.
template <class V, int Side>
INLINE void transpose(V (&rows)[Side]) {
  constexpr int small_side = 16 * Side / sizeof(V);
  UNROLL for (int first = 0; first < Side; first += small_side)
    transpose_squares<small_side>(rows + first);
  if constexpr (Side > small_side) transpose_squares<Side, small_side>(rows);
}

template <class T, int Lanes>
INLINE Vector<T, Lanes / 2> first_half(Vector<T, Lanes> whole) {
  Vector<T, Lanes / 2> half;
  __builtin_memcpy(&half, &whole, sizeof half);
  return half;
}

template <class T, int Lanes>
INLINE Vector<T, Lanes / 2> sum_of_halves(Vector<T, Lanes> whole) {
  Vector<T, Lanes / 2> halves[2];
  __builtin_memcpy(halves, &whole, sizeof whole);
  return halves[0] + halves[1];
}

// Adds the sum of all lanes of four[i] to sums[i]. The four sums share their shuffles.
template <class T, int Lanes>
INLINE void add_lane_sums(const Vector<T, Lanes> (&four)[4], T* sums) {
  if constexpr (Lanes * sizeof(T) > 32) {
    Vector<T, Lanes / 2> folded[4];
    UNROLL for (int i = 0; i < 4; ++i)
      folded[i] = sum_of_halves<T, Lanes>(four[i]);
    add_lane_sums<T, Lanes / 2>(folded, sums);
  } else if constexpr (Lanes >= 4) {
    const auto fold_together = [](auto a, auto b) {
      return shuffle<Zip<4, 0>>(a, b) + shuffle<Zip<4, 1>>(a, b);
    };
    const Vector<T, Lanes> front = fold_together(four[0], four[1]);
    const Vector<T, Lanes> back = fold_together(four[2], four[3]);
    const auto total = shuffle<Zip<4, 0, 2>>(front, back) + shuffle<Zip<4, 1, 2>>(front, back);
    if constexpr (Lanes == 4) {
      store(sums, load<4>(sums) + total);
    } else {
      store(sums, load<4>(sums) + sum_of_halves<T, Lanes>(total));
    }
  } else {
    UNROLL for (int i = 0; i < 4; ++i)
      sums[i] += Lanes == 1 ? four[i][0] : four[i][0] + four[i][Lanes - 1];
  }
}

// The same for eight vectors, which share still more of their shuffles.
template <class T, int Lanes>
INLINE void add_lane_sums(const Vector<T, Lanes> (&eight)[8], T* sums) {
  using V = Vector<T, Lanes>;
  if constexpr (Lanes >= 8) {
    // Each fold halves the lanes that a sum is spread over, and keeps the sums in order.
    const auto fold = [](V a, V b) { return shuffle<EvenLanes>(a, b) + shuffle<OddLanes>(a, b); };
    const V front = fold(fold(eight[0], eight[1]), fold(eight[2], eight[3]));
    const V back = fold(fold(eight[4], eight[5]), fold(eight[6], eight[7]));
    const V total = fold(front, back);
    if constexpr (Lanes == 8) {
      store(sums, load<8>(sums) + total);
    } else {
      store(sums, load<8>(sums) + first_half<T, Lanes>(fold(total, total)));
    }
  } else {
    const V front[4] = {eight[0], eight[1], eight[2], eight[3]};
    const V back[4] = {eight[4], eight[5], eight[6], eight[7]};
    add_lane_sums<T, Lanes>(front, sums);
    add_lane_sums<T, Lanes>(back, sums + 4);
  }
}
