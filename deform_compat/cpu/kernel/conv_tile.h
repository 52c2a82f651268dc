// A run of output pixels, which may go on from one image into the next, and its samples.
#pragma once

#include "conv_layout.h"
#include "product.h"

template <class T, bool Backward>
class ConvTile {
 public:
  ConvTile(const ConvJob& job, Scratch& scratch)
      : samples(scratch, job.taps * job.tile),
        job_(job),
        plane_(job.out_height * job.out_width),
        window_y_(scratch.take<T>(job.tile)),
        window_x_(scratch.take<T>(job.tile)),
        first_cell_(scratch.take<int32_t>(job.tile)),
        gathered_(scratch.take<T>(3 * job.tile)) {}

  // Calls body() with this tile set to each tile of one of the job's pixel parts in turn.
  template <class Body>
  void for_each_in(i64 part, Body body) {
    constexpr i64 panel = kPanelVectors * kWide<T>;
    const i64 total = job_.images * plane_;
    const i64 unit =
        job_.tile % panel == 0 && total >= 8 * panel * job_.pixel_parts ? panel : kWide<T>;
    const Range mine = part_of(divide_up(total, unit), part, job_.pixel_parts);
    const i64 tiles = divide_up(mine.size() * unit, job_.tile);
    for (i64 t = 0; t < tiles; ++t) {
      const Range units = part_of(mine.size(), t, tiles);
      const i64 first = (mine.begin + units.begin) * unit;
      move_to(first, smaller(units.size() * unit, total - first));
      body();
    }
  }

  // Calls body(at, start, count) for each image's share of the tile: `count` pixels that lie at
  // `at` in the tile, and at `start` in the first channel of a tensor with so many channels.
  template <class Body>
  INLINE void for_each_image(i64 channels, Body body) const {
    for (i64 at = 0, image = image_, pixel = pixel_; at < pixels; ++image, pixel = 0) {
      const i64 count = smaller(plane_ - pixel, pixels - at);
      body(at, image * channels * plane_ + pixel, count);
      at += count;
    }
  }

  INLINE void read(const void* tensor, i64 channels, i64 channel, T* to) const {
    const T* from = static_cast<const T*>(tensor) + channel * plane_;
    for_each_image(channels, [&](i64 at, i64 start, i64 n) { copy(to + at, from + start, n); });
  }

  INLINE void write(const T* from, void* tensor, i64 channels, i64 channel) const {
    T* to = static_cast<T*>(tensor) + channel * plane_;
    for_each_image(channels, [&](i64 at, i64 start, i64 n) { copy(to + start, from + at, n); });
  }

  // Fills `samples`, as [tap][job.tile], unless they are this offset group's already.
  void locate(i64 group) {
    if (group == located_) return;
    located_ = group;
    const Locator<T, Backward> locator(job_, samples);
    const i64 channels = job_.offset_groups * job_.taps, end = padded;
    const T *window_y = window_y_, *window_x = window_x_;
    const int32_t* first_cell = first_cell_;
    for (i64 tap = 0; tap < job_.taps; ++tap) {
      const i64 channel = group * job_.taps + tap, at = tap * job_.tile;
      const T* y = row(job_.offset, 2 * channels, 2 * channel, gathered_);
      const T* x = row(job_.offset, 2 * channels, 2 * channel + 1, gathered_ + job_.tile);
      const T* mask =
          job_.mask ? row(job_.mask, channels, channel, gathered_ + 2 * job_.tile) : nullptr;
      const T tap_y = tap / job_.kernel_width * job_.dilation_y;
      const T tap_x = tap % job_.kernel_width * job_.dilation_x;
      for (i64 p = 0; p < end; p += kBlock<T>) {
        locator.locate(at + p, load_block(window_y + p) + tap_y + load_block(y + p),
                       load_block(window_x + p) + tap_x + load_block(x + p),
                       mask ? load_block(mask + p) : Block<T>{} + 1,
                       load<kBlock<T>>(first_cell + p));
      }
    }
  }

  Samples<T> samples;
  i64 pixels = 0, padded = 0;  // padded: up to whole vectors, with samples that nobody uses

 private:
  void move_to(i64 first, i64 count) {
    pixels = count, padded = round_up(count, kWide<T>);
    image_ = first / plane_, pixel_ = first % plane_, located_ = -1;
    i64 image = image_, y = pixel_ / job_.out_width, x = pixel_ % job_.out_width;
    for (i64 p = 0; p < padded; ++p) {
      window_y_[p] = y * job_.stride_y - job_.pad_y;
      window_x_[p] = x * job_.stride_x - job_.pad_x;
      first_cell_[p] = image * cells_per_image(job_);
      if (p + 1 >= pixels || ++x < job_.out_width) continue;
      x = 0;
      if (++y == job_.out_height) y = 0, ++image;
    }
  }

  // The tile's part of one channel: in place if it is in one piece, else gathered in `spare`.
  INLINE const T* row(const void* tensor, i64 channels, i64 channel, T* spare) const {
    if (pixel_ + padded > plane_) {
      read(tensor, channels, channel, spare);
      for (i64 p = pixels; p < padded; ++p) spare[p] = 0;
      return spare;
    }
    const T* start =
        static_cast<const T*>(tensor) + (image_ * channels + channel) * plane_ + pixel_;
    // There are too many channels for the hardware to foresee the next tile's.
    prefetch<T>(start, padded, padded);
    return start;
  }

  const ConvJob job_;
  const i64 plane_;
  T *const window_y_, *const window_x_;
  int32_t* const first_cell_;
  T* const gathered_;
  i64 image_ = 0, pixel_ = 0, located_ = -1;
};
