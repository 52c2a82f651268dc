// Bilinear sampling and its derivatives, for both operators.
//
// Images are read from a table of cells, one per pixel, each holding adjacent channels. Zeros
// surround the image: two rows above, one below and a column on each side. A sample outside the
// image reads the four zeros at cell 0, so no load needs a test and no NaN leaks into it.
#pragma once

#include "job.h"

INLINE i64 cells_per_line(const Job& job) { return job.width + 2; }
INLINE i64 cells_per_image(const Job& job) { return (job.height + 3) * cells_per_line(job); }
INLINE i64 cell_of(const Job& job, i64 y, i64 x) { return (y + 2) * cells_per_line(job) + x + 1; }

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

template <class T>
INLINE Block<T> floor_of(Block<T> value) {
  const Block<T> truncated =
      __builtin_convertvector(__builtin_convertvector(value, Indices<T>), Block<T>);
  return truncated > value ? truncated - 1 : truncated;
}

template <class T, bool Backward>
class Locator {
 public:
  Locator(const Job& job, const Samples<T>& samples)
      : to_(samples),
        height_(job.height),
        width_(job.width),
        line_(cells_per_line(job)),
        // Under torchvision's rule the backward reads the image at exactly -1, for the slope.
        lowest_(Backward && !job.zero_edge ? T(-1) : T(-1) + kEpsilon / 2) {}

  // Only coordinates known to be near the image become integers. NaN gives NaN weights.
  INLINE void locate(i64 at, Block<T> y, Block<T> x, Block<T> mask, Indices<T> first_cell) const {
    const Block<T> zero{};
    const auto near = (y >= lowest_) & (y < height_) & (x >= lowest_) & (x < width_);
    const Block<T> undefined = ((y != y) | (x != x)) ? zero + T(__builtin_nan("")) : zero;
    y = near ? y : zero - 2;
    x = near ? x : zero - 1;
    const Block<T> top = floor_of<T>(y), left = floor_of<T>(x);
    const Block<T> down = y - top + undefined, right = x - left;
    const Indices<T> row = __builtin_convertvector(top, Indices<T>) + 2;
    store(to_.cell + at, first_cell + row * line_ + __builtin_convertvector(left, Indices<T>) + 1);
    const Block<T> upper = (1 - down) * mask, lower = down * mask;
    store(to_.weight[0] + at, upper * (1 - right));
    store(to_.weight[1] + at, upper * right);
    store(to_.weight[2] + at, lower * (1 - right));
    store(to_.weight[3] + at, lower * right);
    if constexpr (Backward) {
      store(to_.down + at, down);
      store(to_.right + at, right);
      store(to_.mask + at, mask);
      store(to_.valued + at, (near & ((y == -1) | (x == -1))) ? zero : zero + 1);
    }
  }

 private:
  static constexpr T kEpsilon = sizeof(T) == 4 ? __FLT_EPSILON__ : __DBL_EPSILON__;
  const Samples<T> to_;
  const T height_, width_;
  const int32_t line_;
  const T lowest_;
};

// Distances in a table, in values.
struct Steps {
  i64 right, down, block;
};

// One sample's weights, ready to blend any block of its channels.
template <class T>
struct Blend {
  T weight[4];

  INLINE Blend(const Samples<T>& samples, i64 at) {
    UNROLL for (int corner = 0; corner < 4; ++corner) weight[corner] = samples.weight[corner][at];
  }

  // Two short chains of sums, since a long one would leave the processor waiting.
  template <int Blocks>
  INLINE void add(const T* cell, const Steps& steps, Block<T>* upper, Block<T>* lower) const {
    UNROLL for (int corner = 0; corner < 4; ++corner) {
      const T* from = cell + corner / 2 * steps.down + corner % 2 * steps.right;
      if (Blocks > 1) asm("" : "+r"(from));  // one register a corner, in place of one a load
      Block<T>* sums = corner < 2 ? upper : lower;
      UNROLL for (int b = 0; b < Blocks; ++b) {
        sums[b] += weight[corner] * load_block(from + b * kBlock<T>);
      }
    }
  }

  INLINE Block<T> of(const T* cell, const Steps& steps) const {
    Block<T> upper{}, lower{};
    add<1>(cell, steps, &upper, &lower);
    return upper + lower;
  }

  INLINE void scatter(Block<T> grad, T* cell, const Steps& steps) const {
    T* const corners[4] = {cell, cell + steps.right, cell + steps.down,
                           cell + steps.down + steps.right};
    UNROLL for (int c = 0; c < 4; ++c) store(corners[c], load_block(corners[c]) + weight[c] * grad);
  }
};

// The dot products of a sample's gradient with the four terms of
//   value = a + right * b + down * c + right * down * d,
// from which its offset and mask gradients follow. Subtracting first keeps flat images exact.
template <class T>
struct Dots {
  Block<T> terms[4] = {};

  INLINE void add(Block<T> grad, const T* cell, const Steps& steps) {
    const Block<T> top_left = load_block(cell), bottom_left = load_block(cell + steps.down);
    const Block<T> across = load_block(cell + steps.right) - top_left;
    terms[0] += grad * top_left;
    terms[1] += grad * across;
    terms[2] += grad * (bottom_left - top_left);
    terms[3] += grad * (load_block(cell + steps.down + steps.right) - bottom_left - across);
  }

  INLINE void add_to(T* sums) { add_lane_sums<T>(terms, sums); }
};

template <class T>
struct PositionGradients {
  Block<T> y, x, mask;

  // For a block of samples. `sums` has four values for each, from Dots.
  INLINE PositionGradients(const Samples<T>& samples, i64 at, const T* sums) {
    Block<T> read[4], even[2], odd[2];
    UNROLL for (int i = 0; i < 4; ++i) read[i] = load_block(sums + 4 * at + i * kBlock<T>);
    UNROLL for (int i = 0; i < 2; ++i) {
      even[i] = shuffle<Alternate<0>>(read[2 * i], read[2 * i + 1]);
      odd[i] = shuffle<Alternate<1>>(read[2 * i], read[2 * i + 1]);
    }
    const Block<T> a = shuffle<Alternate<0>>(even[0], even[1]);
    const Block<T> b = shuffle<Alternate<0>>(odd[0], odd[1]);
    const Block<T> c = shuffle<Alternate<1>>(even[0], even[1]);
    const Block<T> d = shuffle<Alternate<1>>(odd[0], odd[1]);
    const Block<T> down = load_block(samples.down + at), right = load_block(samples.right + at);
    const Block<T> scale = load_block(samples.mask + at), slope = c + right * d;
    y = slope * scale;
    x = (b + down * d) * scale;
    mask = load_block(samples.valued + at) != 0 ? a + right * b + down * slope : Block<T>{};
  }
};
