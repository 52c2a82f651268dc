// The DCNv3/v4 operator. A plane is one group of one image. A thread copies one plane at a time
// into a table of its own, which then stays in its cache.
#pragma once

#include <string.h>

#include "sampling.h"

template <class T, bool Backward>
class Aggregate {
 public:
  Aggregate(const AggregateJob& job, Scratch& scratch)
      : job_(job),
        depth_(job.channels / job.offset_groups),
        cell_size_(round_up(depth_, kBlock<T>)),
        table_size_(cells_per_image(job) * cell_size_),
        steps_{cell_size_, cells_per_line(job) * cell_size_, kBlock<T>},
        tile_(larger(kSamplesAtOnce / job.taps, 1)),
        room_(round_up(tile_ * job.taps, kBlock<T>)),
        samples_(scratch, room_),
        table_(scratch.take<T>(table_size_)),
        grad_table_(job.grad_input ? scratch.take<T>(table_size_) : nullptr),
        taps_(scratch.take<T>(2 * job.taps)),
        positions_(scratch.take<T>(2 * room_)),
        masks_(scratch.take<T>(room_)),
        dots_(scratch.take<T>(4 * room_)),
        pixel_(scratch.take<T>(cell_size_)) {
    if (scratch.failed()) return;
    memset(table_, 0, table_size_ * sizeof(T));
    memset(positions_, 0, 2 * room_ * sizeof(T));
    memset(masks_, 0, room_ * sizeof(T));
    memset(pixel_, 0, cell_size_ * sizeof(T));
    list_taps();
  }
  static i64 items(const AggregateJob& job) { return job.plane_parts * job.pixel_parts; }

  void run(i64 item) {
    const Range planes =
        part_of(job_.images * job_.offset_groups, item / job_.pixel_parts, job_.plane_parts);
    for (i64 plane = planes.begin; plane < planes.end; ++plane) {
      run_plane(plane, item % job_.pixel_parts);
    }
  }

 private:
  static constexpr i64 kSamplesAtOnce = 288;

  void run_plane(i64 plane, i64 part) {
    image_ = plane / job_.offset_groups, group_ = plane % job_.offset_groups;
    const T* input = static_cast<const T*>(job_.input);
    for_each_cell([&](i64 cell, i64 at) { copy(table_ + cell, input + at, depth_); });
    if (grad_table_) memset(grad_table_, 0, table_size_ * sizeof(T));
    const Range mine = part_of(job_.out_height * job_.out_width, part, job_.pixel_parts);
    for (i64 first = mine.begin; first < mine.end; first += tile_) {
      const Range pixels{first, smaller(first + tile_, mine.end)};
      locate(pixels);
      Backward ? backward(pixels) : forward(pixels);
    }
    if (!grad_table_) return;
    const i64 input_size = job_.images * job_.height * job_.width * job_.channels;
    T* grad = static_cast<T*>(job_.grad_input) + part * input_size;  // a copy for each part
    for_each_cell([&](i64 cell, i64 at) { copy(grad + at, grad_table_ + cell, depth_); });
  }

  // One group's values lie far apart, which the hardware does not foresee. So while a pixel is
  // computed, fetch its counterpart in the next tile, and its input for the next group.
  INLINE void prefetch_after(i64 pixel) const {
    const i64 pixels = job_.out_height * job_.out_width, next = pixel + smaller(tile_, pixels);
    const i64 ahead = next < pixels ? slot(next) : slot(next - pixels) + 1;
    prefetch<T>(job_.offset, ahead * 2 * job_.taps, 2 * job_.taps);
    prefetch<T>(job_.mask, ahead * job_.taps, job_.taps);
    prefetch<T>(Backward ? job_.grad : job_.output, ahead * depth_, depth_);
    if (pixels == job_.height * job_.width)
      prefetch<T>(job_.input, (slot(pixel) + 1) * depth_, depth_);
  }

  i64 center_y() const { return job_.dilation_y * (job_.kernel_height - 1) / 2; }
  i64 center_x() const { return job_.dilation_x * (job_.kernel_width - 1) / 2; }

  static Block<T> pairs(i64 x, i64 y) {
    return shuffle<Zip<2, 0>>(Block<T>{} + T(x), Block<T>{} + T(y));
  }

  // Each tap's (x, y) from the window's centre.
  void list_taps() {
    T* tap = taps_;
    for (i64 i = 0; i < job_.kernel_width; ++i) {
      for (i64 j = 0; j < job_.kernel_height; ++j) {
        if (job_.remove_center && i == job_.kernel_width / 2 && j == job_.kernel_height / 2)
          continue;
        *tap++ = i * job_.dilation_x - center_x();
        *tap++ = j * job_.dilation_y - center_y();
      }
    }
  }

  // Calls body(place in the table, place in the input) for each pixel of the image.
  template <class Body>
  INLINE void for_each_cell(Body body) const {
    i64 at = image_ * job_.height * job_.width * job_.channels + group_ * depth_;
    for (i64 y = 0; y < job_.height; ++y) {
      i64 cell = cell_of(job_, y, 0) * cell_size_;
      for (i64 x = 0; x < job_.width; ++x, cell += cell_size_, at += job_.channels) body(cell, at);
    }
  }

  // The number of this group of an output pixel, among those of the whole batch.
  i64 slot(i64 pixel) const {
    return (image_ * job_.out_height * job_.out_width + pixel) * job_.offset_groups + group_;
  }

  void locate(Range pixels) {
    constexpr int n = kBlock<T>;
    const i64 taps = job_.taps, pitch = job_.offset_groups * taps;
    const T scale = job_.offset_scale, *tap = taps_;
    const T* offset = static_cast<const T*>(job_.offset) + slot(pixels.begin) * 2 * taps;
    const T* mask = static_cast<const T*>(job_.mask) + slot(pixels.begin) * taps;
    T *positions = positions_, *masks = masks_;
    const Block<T> stride = pairs(job_.stride_x, 0);
    for (i64 pixel = pixels.begin; pixel < pixels.end;) {
      const i64 y = pixel / job_.out_width, x = pixel % job_.out_width;
      Block<T> center = pairs(x * job_.stride_x - job_.pad_x + center_x(),
                              y * job_.stride_y - job_.pad_y + center_y());
      for (const i64 end = smaller(pixel - x + job_.out_width, pixels.end); pixel < end; ++pixel) {
        const auto place = [&](i64 i) {
          store(positions + i, center + scale * (load_block(tap + i) + load_block(offset + i)));
        };
        if (2 * taps >= n) {
          for (i64 i = 0; i < 2 * taps - n; i += n) place(i);
          place(2 * taps - n);
        } else {
          const T first[2] = {center[0], center[1]};
          for (i64 i = 0; i < 2 * taps; ++i)
            positions[i] = first[i % 2] + scale * (tap[i] + offset[i]);
        }
        copy(masks, mask, taps);
        center += stride, offset += 2 * pitch, mask += pitch, positions += 2 * taps, masks += taps;
      }
    }
    const Locator<T, Backward> locator(job_, samples_);
    for (i64 at = 0; at < pixels.size() * taps; at += n) {
      const Block<T> a = load_block(positions_ + 2 * at), b = load_block(positions_ + 2 * at + n);
      locator.locate(at, shuffle<Alternate<1>>(a, b), shuffle<Alternate<0>>(a, b),
                     load_block(masks_ + at), Indices<T>{});
    }
  }

  void forward(Range pixels) const {
    for (i64 first = 0; first < cell_size_;) {
      const i64 blocks = (cell_size_ - first) / kBlock<T>;
      first += blocks >= 4   ? sum_taps<4>(pixels, first)
               : blocks >= 2 ? sum_taps<2>(pixels, first)
                             : sum_taps<1>(pixels, first);
    }
  }

  // Returns the number of channels done.
  template <int Blocks>
  __attribute__((noinline)) i64 sum_taps(Range pixels, i64 first_channel) const {
    constexpr int n = kBlock<T>;
    const Samples<T> samples = samples_;
    const Steps steps = steps_;
    const T* table = table_ + first_channel;
    const i64 taps = job_.taps, count = smaller(Blocks * n, depth_ - first_channel);
    T* output = static_cast<T*>(job_.output) + slot(pixels.begin) * depth_ + first_channel;
    for (i64 at = 0, pixel = pixels.begin; pixel < pixels.end; ++pixel, output += job_.channels) {
      if (first_channel == 0) prefetch_after(pixel);
      Block<T> upper[Blocks] = {}, lower[Blocks] = {};
      for (const i64 end = at + taps; at < end; ++at) {
        const Blend<T> blend(samples, at);
        const T* cell = table + samples.cell[at] * steps.right;
        blend.template add<Blocks>(cell, steps, upper, lower);
      }
      T* to = count == Blocks * n ? output : pixel_;
      UNROLL for (int b = 0; b < Blocks; ++b) store(to + b * n, upper[b] + lower[b]);
      if (to != output) copy(output, to, count);
    }
    return Blocks * n;
  }

  void backward(Range pixels) const {
    const Samples<T> samples = samples_;
    const Steps steps = steps_;
    const i64 taps = job_.taps, count = pixels.size() * taps;
    const bool take_dots = job_.grad_offset || job_.grad_mask;
    const T *table = table_, *grad = pixel_;
    T* const grad_table = grad_table_;
    memset(dots_, 0, 4 * room_ * sizeof(T));
    for (i64 at = 0, pixel = pixels.begin; at < count; ++pixel) {
      prefetch_after(pixel);
      copy(pixel_, static_cast<const T*>(job_.grad) + slot(pixel) * depth_, depth_);
      for (const i64 end = at + taps; at < end; ++at) {
        const Blend<T> blend(samples, at);
        const i64 cell = samples.cell[at] * steps.right;
        Dots<T> sums;
        for (i64 c = 0; c < steps.right; c += kBlock<T>) {
          const Block<T> part = load_block(grad + c);
          if (take_dots) sums.add(part, table + cell + c, steps);
          if (grad_table) blend.scatter(part, grad_table + cell + c, steps);
        }
        sums.add_to(dots_ + 4 * at);
      }
    }
    if (take_dots) write_position_gradients(pixels);
  }

  // They pass through the buffers that held the positions and masks.
  void write_position_gradients(Range pixels) const {
    constexpr int n = kBlock<T>;
    const i64 taps = job_.taps;
    const T scale = job_.offset_scale;
    for (i64 at = 0; at < pixels.size() * taps; at += n) {
      const PositionGradients<T> gradients(samples_, at, dots_);
      store(positions_ + 2 * at, shuffle<Zip<n, 0>>(gradients.x, gradients.y) * scale);
      store(positions_ + 2 * at + n, shuffle<Zip<n, 1>>(gradients.x, gradients.y) * scale);
      store(masks_ + at, gradients.mask);
    }
    for (i64 p = 0; p < pixels.size(); ++p) {
      const i64 at = slot(pixels.begin + p) * taps;
      if (job_.grad_offset) {
        copy(static_cast<T*>(job_.grad_offset) + 2 * at, positions_ + 2 * p * taps, 2 * taps);
      }
      if (job_.grad_mask) copy(static_cast<T*>(job_.grad_mask) + at, masks_ + p * taps, taps);
    }
  }

  const AggregateJob job_;
  const i64 depth_, cell_size_, table_size_;
  const Steps steps_;
  const i64 tile_, room_;  // pixels at a time, and space for their samples
  const Samples<T> samples_;
  T *const table_, *const grad_table_, *const taps_, *const positions_, *const masks_;
  T *const dots_, *const pixel_;
  i64 image_ = 0, group_ = 0;
};
