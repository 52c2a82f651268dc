// Where a bilinear or trilinear sample lies, and its derivatives. All operators share this.
#pragma once

#include "shuffle.h"

template <int Rank>
constexpr int kCorners = 1 << Rank;

// The z, y or x of a vector of samples, as a whole pixel and a fraction. No float ever holds the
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

// With `down` and `right` as the fractions of its y and x, a bilinear sample's value is
//
//   value = base + right * along_x + down * along_y + right * down * twist.
//
// A trilinear sample has four more terms, which say how these four change from its first slice to
// its second. Its dots are the dot products of its gradient with each term, over all its channels.
// Taking the differences of the corners first keeps the slopes of a flat image exactly zero.
template <class T, int Lanes, int Rank>
struct Dots {
  using V = Vector<T, Lanes>;
  static constexpr int kTerms = kCorners<Rank>;
  V terms[kTerms] = {};  // in the order of the formula; not yet summed over the lanes

  // load_corner(corner) gives a vector of that corner's channels.
  template <class LoadCorner>
  INLINE void add(V grad, LoadCorner load_corner) {
    V values[kTerms];
    UNROLL for (int corner = 0; corner < kTerms; ++corner)
      values[corner] = load_corner(corner);
    // Differences along x, then y and then z turn the corners into the terms.
    UNROLL for (int step = 1; step < kTerms; step *= 2) {
      UNROLL for (int corner = 0; corner < kTerms; ++corner) {
        if (corner & step) values[corner] -= values[corner - step];
      }
    }
    UNROLL for (int term = 0; term < kTerms; ++term)
      terms[term] += grad * values[term];
  }
};

// For a narrow vector of samples, the gradient's dot product with the slope along each axis, and
// with the value. The slopes, times the mask, are the offset's gradient. The value is the mask's.
template <class T, int Rank>
struct Slopes {
  Narrow<T> along[Rank];  // y and x, or z, y and x
  Narrow<T> value;

  // `dots` is [sample][term].
  INLINE Slopes(const T* dots, const Narrow<T> (&fractions)[Rank]) {
    Narrow<T> terms[kTerms];
    load_terms(dots, terms);
    const Narrow<T> down = fractions[Rank - 2], right = fractions[Rank - 1];
    if constexpr (Rank == 3) {
      along[0] = terms[4] + right * terms[5] + down * (terms[6] + right * terms[7]);
      UNROLL for (int term = 0; term < 4; ++term)
        terms[term] += fractions[0] * terms[4 + term];
    }
    const Narrow<T> base = terms[0], along_x = terms[1], along_y = terms[2], twist = terms[3];
    along[Rank - 2] = along_y + right * twist;
    along[Rank - 1] = along_x + down * twist;
    value = base + right * along_x + down * along[Rank - 2];
  }

 private:
  static constexpr int kTerms = kCorners<Rank>;

  // Sorting the lanes into even and odd ones, once for each axis, gives each term its own vector.
  static INLINE void load_terms(const T* dots, Narrow<T> (&terms)[kTerms]) {
    UNROLL for (int i = 0; i < kTerms; ++i)
      terms[i] = load_narrow(dots + i * kNarrow<T>);
    UNROLL for (int axis = 0; axis < Rank; ++axis) {
      Narrow<T> sorted[kTerms];
      UNROLL for (int i = 0; i < kTerms / 2; ++i) {
        sorted[i] = shuffle<EvenLanes>(terms[2 * i], terms[2 * i + 1]);
        sorted[kTerms / 2 + i] = shuffle<OddLanes>(terms[2 * i], terms[2 * i + 1]);
      }
      UNROLL for (int i = 0; i < kTerms; ++i)
        terms[i] = sorted[i];
    }
  }
};
