// Locates the convolution's samples in a table, blends them and scatters their gradients.
// README.h defines the words, and draws the table in its section 4.
#pragma once

#include "bilinear.h"
#include "conv_layout.h"

// Located samples. Each array has one value for each sample.
template <class T, int Rank>
struct Samples {
  int32_t* cell;              // of the first corner
  T* weight[kCorners<Rank>];  // of each corner, times the mask

  // Only the backward fills these.
  T* fraction[Rank];  // of each coordinate
  T* mask;
  // This is 0 for a sample on the edge that reads the image only for its slope. It is 1 for all
  // others, even for those outside the image, which read zeros.
  T* has_value;

  Samples(Scratch& scratch, i64 count) : cell(scratch.take<int32_t>(count)) {
    const i64 step = odd_lines<float>(count);
    T* next = scratch.take<T>((kCorners<Rank> + Rank + 2) * step);
    const auto allot = [&](T*& array) {
      array = next;
      if (next) next += step;
    };
    for (T*& array : weight) allot(array);
    for (T*& array : fraction) allot(array);
    allot(mask);
    allot(has_value);
  }
};

// Fills Samples, one wide vector at a time.
template <class T, int Rank, bool Backward>
class Locator {
 public:
  Locator(const ConvJob& job, const Samples<T, Rank>& samples)
      : samples_(samples),
        // Under torchvision's rule the backward reads the image at exactly -1, for the slope.
        edge_is_outside_(Backward && !job.zero_edge ? kFalse : kTrue) {
    for (int axis = 0; axis < Rank; ++axis) {
      lengths_[axis] = axis_of<Rank>(job, axis).length;
      cell_steps_[axis] = cells_to_corner(job, 1 << (Rank - 1 - axis));
    }
  }

  // `taps` are where the samples would lie with no offset. A NaN offset gives NaN weights.
  INLINE void locate(i64 at, const Indices<T> (&taps)[Rank], const Wide<T> (&offsets)[Rank],
                     Wide<T> mask, Indices<T> image_first_cell) {
    const Wide<T> zero{};
    Indices<T> pixels[Rank], on_edge{}, inside = Indices<T>{} + kTrue;
    Wide<T> fractions[Rank];
    auto is_nan = offsets[0] != offsets[0];
    UNROLL for (int axis = 0; axis < Rank; ++axis) {
      const Coordinate<Wide<T>> coordinate(taps[axis], offsets[axis]);
      pixels[axis] = coordinate.pixel;
      fractions[axis] = coordinate.fraction;
      on_edge |= coordinate.on_edge();
      inside &= coordinate.touches(Indices<T>{} + lengths_[axis]);
      is_nan |= offsets[axis] != offsets[axis];
    }
    inside &= ~(on_edge & edge_is_outside_);
    fractions[0] = is_nan ? zero + T(__builtin_nan("")) : fractions[0];

    store(samples_.cell + at, image_first_cell + cell_in_image(pixels, inside));
    store_weights(at, fractions, mask);
    if constexpr (Backward) {
      UNROLL for (int axis = 0; axis < Rank; ++axis)
        store(samples_.fraction[axis] + at, fractions[axis]);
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

  // This is cell_of, and `& inside` moves a sample outside the image to its first cell.
  INLINE Indices<T> cell_in_image(const Indices<T> (&pixels)[Rank], Indices<T> inside) const {
    Indices<T> cell = (pixels[Rank - 1] + 1) & inside;
    cell += ((pixels[Rank - 2] + kRowsAbove) & inside) * cell_steps_[Rank - 2];
    if constexpr (Rank == 3) cell += ((pixels[0] + 1) & inside) * cell_steps_[0];
    return cell;
  }

  INLINE void store_weights(i64 at, const Wide<T> (&fractions)[Rank], Wide<T> mask) const {
    UNROLL for (int corner = 0; corner < kCorners<Rank>; ++corner) {
      Wide<T> weight = mask;
      UNROLL for (int axis = 0; axis < Rank; ++axis) {
        const bool is_past_sample = corner >> (Rank - 1 - axis) & 1;
        weight *= is_past_sample ? fractions[axis] : 1 - fractions[axis];
      }
      store(samples_.weight[corner] + at, weight);
    }
  }

  const Samples<T, Rank> samples_;
  const int32_t edge_is_outside_;
  int32_t lengths_[Rank];
  int32_t cell_steps_[Rank];  // from a pixel to the next one along each axis
  Indices<T> saw_edge_{};
};

// One sample's weights, ready for any block of its channels. `first_corner` points into a table.
template <class T, int Lanes, int Rank>
struct CornerWeights {
  T weight[kCorners<Rank>];

  // All are read through one pointer, since the loops that use this are short of registers.
  INLINE CornerWeights(const Samples<T, Rank>& samples, i64 at) {
    const T* first = samples.weight[0] + at;
    const i64 step = samples.weight[1] - samples.weight[0];
    UNROLL for (int corner = 0; corner < kCorners<Rank>; ++corner)
      weight[corner] = first[corner * step];
  }

  // The sum starts at zero so that the compiler has only one way to fuse its multiplications and
  // additions. It then rounds alike wherever this is inlined.
  INLINE Vector<T, Lanes> blend(const T* first_corner, const TableSteps& steps) const {
    Vector<T, Lanes> sum{};
    UNROLL for (int corner = 0; corner < kCorners<Rank>; ++corner)
      sum += weight[corner] * load<Lanes>(first_corner + steps.to_corner(corner));
    return sum;
  }

  // The additions are not atomic, so the caller must own all the corners.
  template <bool Thin>
  INLINE void scatter(Vector<T, Lanes> grad, T* first_corner, const TableSteps& steps) const {
    UNROLL for (int corner = 0; corner < kCorners<Rank>; ++corner) {
      T* cell = first_corner + steps.to_corner(corner);
      if constexpr (Thin) {
        // A whole vector would spill into the next cells, which may have another owner.
        if (steps.right == Lanes / 2) {
          store(cell, load<Lanes / 2>(cell) + weight[corner] * first_half<T, Lanes>(grad));
          continue;
        }
        for (i64 lane = 0; lane < steps.right; ++lane) cell[lane] += weight[corner] * grad[lane];
      } else {
        store(cell, load<Lanes>(cell) + weight[corner] * grad);
      }
    }
  }
};
