// Locates the convolution's samples in a table, blends them and scatters their gradients.
// README.h defines the words, and draws the table in its section 4.
#pragma once

#include <initializer_list>

#include "bilinear.h"
#include "conv_layout.h"

// Located samples. Each array has one value for each sample.
template <class T>
struct Samples {
  int32_t* cell;  // of the top left corner
  T* weight[4];   // of each corner, times the mask

  // Only the backward fills these.
  T *down, *right;  // the fractions of y and x
  T* mask;
  // This is 0 for a sample on the edge that reads the image only for its slope. It is 1 for all
  // others, even for those outside the image, which read zeros.
  T* has_value;

  Samples(Scratch& scratch, i64 count) : cell(scratch.take<int32_t>(count)) {
    const i64 step = odd_lines<float>(count);
    T* next = scratch.take<T>(8 * step);
    for (T** array :
         {&weight[0], &weight[1], &weight[2], &weight[3], &down, &right, &mask, &has_value}) {
      *array = next;
      if (next) next += step;
    }
  }
};

// Fills Samples, one wide vector at a time.
template <class T, bool Backward>
class Locator {
 public:
  Locator(const ConvJob& job, const Samples<T>& samples)
      : samples_(samples),
        height_(job.height),
        width_(job.width),
        cells_per_row_(cells_per_row(job)),
        // Under torchvision's rule the backward reads the image at exactly -1, for the slope.
        edge_is_outside_(Backward && !job.zero_edge ? kFalse : kTrue) {}

  // tap_y and tap_x are where the samples would lie with no offset. A NaN offset gives NaN weights.
  INLINE void locate(i64 at, Indices<T> tap_y, Indices<T> tap_x, Wide<T> offset_y, Wide<T> offset_x,
                     Wide<T> mask, Indices<T> image_first_cell) {
    const Wide<T> zero{};
    const Coordinate<Wide<T>> y(tap_y, offset_y), x(tap_x, offset_x);
    const Indices<T> on_edge = y.on_edge() | x.on_edge();
    const Indices<T> inside = y.touches(Indices<T>{} + height_) & x.touches(Indices<T>{} + width_) &
                              ~(on_edge & edge_is_outside_);
    const auto is_nan = (offset_y != offset_y) | (offset_x != offset_x);
    const Wide<T> down = is_nan ? zero + T(__builtin_nan("")) : y.fraction;
    const Wide<T> right = x.fraction;

    // This is cell_of(y, x), and `& inside` moves a sample outside the image to its first cell.
    const Indices<T> row = (y.pixel + kRowsAbove) & inside;
    store(samples_.cell + at, image_first_cell + row * cells_per_row_ + ((x.pixel + 1) & inside));

    const Wide<T> upper = (1 - down) * mask;
    const Wide<T> lower = down * mask;
    store(samples_.weight[0] + at, upper * (1 - right));
    store(samples_.weight[1] + at, upper * right);
    store(samples_.weight[2] + at, lower * (1 - right));
    store(samples_.weight[3] + at, lower * right);
    if constexpr (Backward) {
      store(samples_.down + at, down);
      store(samples_.right + at, right);
      store(samples_.mask + at, mask);
      store(samples_.has_value + at, as_comparison_of<Wide<T>>(inside & on_edge) ? zero : zero + 1);
      saw_edge_ |= inside & on_edge;
    }
  }

  // Whether any sample so far has a has_value of 0.
  bool saw_edge() const {
    bool any = false;
    for (int lane = 0; lane < kWide<T>; ++lane) any |= saw_edge_[lane] != 0;
    return any;
  }

 private:
  static constexpr int32_t kTrue = -1, kFalse = 0;  // as in a comparison of vectors

  const Samples<T> samples_;
  const int32_t height_, width_, cells_per_row_;
  const int32_t edge_is_outside_;
  Indices<T> saw_edge_{};
};

// One sample's four weights, ready for any block of its channels. `top_left` points into a table.
template <class T, int Lanes>
struct CornerWeights {
  T weight[4];

  // All four are read through one pointer, since the loops that use this are short of registers.
  INLINE CornerWeights(const Samples<T>& samples, i64 at) {
    const T* first = samples.weight[0] + at;
    const i64 step = samples.weight[1] - samples.weight[0];
    UNROLL for (int corner = 0; corner < 4; ++corner)
      weight[corner] = first[corner * step];
  }

  // The sum starts at zero so that the compiler has only one way to fuse its multiplications and
  // additions. It then rounds alike wherever this is inlined.
  INLINE Vector<T, Lanes> blend(const T* top_left, const TableSteps& steps) const {
    Vector<T, Lanes> sum{};
    UNROLL for (int corner = 0; corner < 4; ++corner) {
      const T* cell = top_left + corner / 2 * steps.down + corner % 2 * steps.right;
      sum += weight[corner] * load<Lanes>(cell);
    }
    return sum;
  }

  // The additions are not atomic, so the caller must own all four corners.
  template <bool Thin>
  INLINE void scatter(Vector<T, Lanes> grad, T* top_left, const TableSteps& steps) const {
    UNROLL for (int corner = 0; corner < 4; ++corner) {
      T* cell = top_left + corner / 2 * steps.down + corner % 2 * steps.right;
      if constexpr (Thin) {
        // A whole vector would spill into the next cells, which may have another owner.
        for (i64 lane = 0; lane < steps.right; ++lane) cell[lane] += weight[corner] * grad[lane];
      } else {
        store(cell, load<Lanes>(cell) + weight[corner] * grad);
      }
    }
  }
};
