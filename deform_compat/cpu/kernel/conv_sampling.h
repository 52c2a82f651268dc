// The convolution's bilinear sampling.
//
// Images are read from a table of cells, one per pixel, each holding adjacent channels. Zeros
// surround the image: two rows above, one below and a column on each side. A sample outside the
// image reads the four zeros at cell 0, so no load needs a test and no NaN leaks into it.
#pragma once

#include "bilinear.h"
#include "job.h"

INLINE i64 cells_per_line(const ConvJob& job) { return job.width + 2; }
INLINE i64 cells_per_image(const ConvJob& job) { return (job.height + 3) * cells_per_line(job); }
INLINE i64 cell_of(const ConvJob& job, i64 y, i64 x) {
  return (y + 2) * cells_per_line(job) + x + 1;
}

// A batch of located samples. The last four arrays are filled for the backward only.
template <class T>
struct Samples {
  int32_t* cell;  // of the top-left neighbour
  T* weight[4];   // top left, top right, bottom left, bottom right; times the mask
  T *down, *right, *mask;
  T* valued;  // 0 at a coordinate of exactly -1, where there may be a slope but is no value

  Samples(Scratch& scratch, i64 count) : cell(scratch.take<int32_t>(count)) {
    const i64 step = (round_up(count, 16) | 16);  // an odd number of cache lines
    T* next = scratch.take<T>(8 * step);
    for (T** array : {weight, weight + 1, weight + 2, weight + 3, &down, &right, &mask, &valued}) {
      *array = next;
      if (next) next += step;
    }
  }
};

template <class T, bool Backward>
class Locator {
 public:
  Locator(const ConvJob& job, const Samples<T>& samples)
      : to_(samples),
        height_(job.height),
        width_(job.width),
        line_(cells_per_line(job)),
        // Under torchvision's rule the backward reads the image at exactly -1, for the slope.
        skips_edge_(Backward && !job.zero_edge ? 0 : -1) {}

  // A NaN offset gives NaN weights.
  INLINE void locate(i64 at, Indices<T> top, Indices<T> left, Wide<T> offset_y, Wide<T> offset_x,
                     Wide<T> mask, Indices<T> first_cell) {
    const Wide<T> zero{};
    const Indices<T> none{};
    const Coordinate<Wide<T>> y(top, offset_y), x(left, offset_x);
    const Indices<T> edge = y.on_edge() | x.on_edge();
    const Indices<T> near =
        y.reaches(none + height_) & x.reaches(none + width_) & ~(edge & skips_edge_);
    const auto undefined = (offset_y != offset_y) | (offset_x != offset_x);
    const Wide<T> down = undefined ? zero + T(__builtin_nan("")) : y.rest, right = x.rest;
    store(to_.cell + at, first_cell + ((y.pixel + 2) & near) * line_ + ((x.pixel + 1) & near));
    const Wide<T> upper = (1 - down) * mask, lower = down * mask;
    store(to_.weight[0] + at, upper * (1 - right));
    store(to_.weight[1] + at, upper * right);
    store(to_.weight[2] + at, lower * (1 - right));
    store(to_.weight[3] + at, lower * right);
    if constexpr (Backward) {
      store(to_.down + at, down);
      store(to_.right + at, right);
      store(to_.mask + at, mask);
      store(to_.valued + at, as_mask_of<Wide<T>>(near & edge) ? zero : zero + 1);
      on_edge_ |= near & edge;
    }
  }

  bool touched_edge() const {
    bool any = false;
    for (int i = 0; i < kWide<T>; ++i) any |= on_edge_[i] != 0;
    return any;
  }

 private:
  const Samples<T> to_;
  const int32_t height_, width_, line_, skips_edge_;
  Indices<T> on_edge_{};
};

// Distances in a table, in values.
struct Steps {
  i64 right, down, block;
};

// One sample's weights, ready to blend any block of its channels.
template <class T, int N>
struct Blend {
  T weight[4];

  INLINE Blend(const Samples<T>& samples, i64 at) {
    const T* first = samples.weight[0] + at;  // from one pointer, since registers are short
    const i64 step = samples.weight[1] - samples.weight[0];
    UNROLL for (int corner = 0; corner < 4; ++corner)
      weight[corner] = first[corner * step];
  }

  // The sum starts at zero so that the compiler has one way to fuse it, wherever this is inlined.
  INLINE Vector<T, N> of(const T* cell, const Steps& steps) const {
    Vector<T, N> sum{};
    UNROLL for (int c = 0; c < 4; ++c) {
      sum += weight[c] * load<N>(cell + c / 2 * steps.down + c % 2 * steps.right);
    }
    return sum;
  }

  // In a thin table, a whole block would spill into the next cells, which may be another thread's.
  template <bool Thin>
  INLINE void scatter(Vector<T, N> grad, T* cell, const Steps& steps) const {
    UNROLL for (int c = 0; c < 4; ++c) {
      T* corner = cell + c / 2 * steps.down + c % 2 * steps.right;
      if (!Thin) store(corner, load<N>(corner) + weight[c] * grad);
      for (i64 i = 0; Thin && i < steps.right; ++i) corner[i] += weight[c] * grad[i];
    }
  }
};
