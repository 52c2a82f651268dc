// Where a bilinear sample lies, and its derivatives. All operators share this.
#pragma once

#include "shuffle.h"

// The y or the x of a vector of samples, as a whole pixel and a fraction. No float ever holds the
// sum of the two, so a large image loses no precision.
template <class V>
struct Coordinate {
  using Integers = Vector<int32_t, kLanesOf<V>>;
  Integers pixel;  // at or before the sample
  V fraction;

  // A NaN or huge offset lands far before any image.
  INLINE Coordinate(Integers start, V offset) {
    const V far = V{} + (1 << 30);
    offset = ((offset > -far) & (offset < far)) ? offset : -far;
    const V whole = floor_of(offset);
    pixel = start + __builtin_convertvector(whole, Integers);
    fraction = offset - whole;
  }

  // Whether this pixel or the next lies in 0..length.
  INLINE Integers touches(Integers length) const { return (pixel >= -1) & (pixel < length); }

  // The edge is the coordinate -1 exactly. A sample there has no value, but it has a slope.
  INLINE Integers on_edge() const {
    return (pixel == -1) & as_comparison_of<Integers>(fraction == 0);
  }
};

// With `down` and `right` as the fractions of its y and x, a sample's value is
//
//   value = base + right * along_x + down * along_y + right * down * twist.
//
// Its dots are the dot products of its gradient with these four terms, over all its channels.
// Taking the differences of the corners first keeps the slopes of a flat image exactly zero.
template <class T, int Lanes>
struct Dots {
  using V = Vector<T, Lanes>;
  V terms[4] = {};  // for base, along_x, along_y and twist; not yet summed over the lanes

  INLINE void add(V grad, V top_left, V top_right, V bottom_left, V bottom_right) {
    const V along_x = top_right - top_left;
    terms[0] += grad * top_left;
    terms[1] += grad * along_x;
    terms[2] += grad * (bottom_left - top_left);
    terms[3] += grad * (bottom_right - bottom_left - along_x);
  }
};

// For a narrow vector of samples, the gradient's dot product with the slope along y, the slope
// along x and the value. The first two, times the mask, are the offset's gradient. The third is
// the mask's.
template <class T>
struct Slopes {
  Narrow<T> y, x, value;

  // `dots` is [sample][4].
  INLINE Slopes(const T* dots, Narrow<T> down, Narrow<T> right) {
    // Sorting the lanes into even and odd ones twice gives each of the four terms its own vector.
    Narrow<T> mixed[4], even[2], odd[2];
    UNROLL for (int i = 0; i < 4; ++i)
      mixed[i] = load_narrow(dots + i * kNarrow<T>);
    UNROLL for (int i = 0; i < 2; ++i) {
      even[i] = shuffle<EvenLanes>(mixed[2 * i], mixed[2 * i + 1]);
      odd[i] = shuffle<OddLanes>(mixed[2 * i], mixed[2 * i + 1]);
    }
    const Narrow<T> base = shuffle<EvenLanes>(even[0], even[1]);
    const Narrow<T> along_x = shuffle<EvenLanes>(odd[0], odd[1]);
    const Narrow<T> along_y = shuffle<OddLanes>(even[0], even[1]);
    const Narrow<T> twist = shuffle<OddLanes>(odd[0], odd[1]);
    y = along_y + right * twist;
    x = along_x + down * twist;
    value = base + right * along_x + down * y;
  }
};
