// A run of output pixels, which may go on from one image into the next, and its samples.
#pragma once

#include "conv_layout.h"

template <class T, bool Backward>
class ConvTile {
 public:
  ConvTile(const ConvJob& job, Scratch& scratch)
      : samples(scratch, job.copies * job.taps * job.tile),
        job_(job),
        plane_(job.out_height * job.out_width),
        window_y_(scratch.take<int32_t>(job.tile)),
        window_x_(scratch.take<int32_t>(job.tile)),
        first_cell_(scratch.take<int32_t>(job.tile)),
        gathered_(scratch.take<T>(3 * job.copies * job.taps * job.tile)) {}

  void move_to(Range mine) {
    pixels = mine.size(), padded = round_up(pixels, kWide<T>);
    image_ = mine.begin / plane_, pixel_ = mine.begin % plane_, located_ = -1;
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

  // Calls body(at, image, pixel, count) for each image's share of the tile: `count` pixels that
  // lie at `at` in the tile.
  template <class Body>
  INLINE void for_each_image(Body body) const {
    for (i64 at = 0, image = image_, pixel = pixel_; at < pixels; ++image, pixel = 0) {
      const i64 count = smaller(plane_ - pixel, pixels - at);
      body(at, image, pixel, count);
      at += count;
    }
  }

  // The tile's part of some channels, as rows `step` apart that end in zeros up to `padded`.
  void gather(const Maps& maps, Range channels, T* to, i64 step) const {
    for (i64 c = 0; c < channels.size(); ++c) store(to + c * step + padded - kWide<T>, Wide<T>{});
    with_storage<T>(maps.type, [&](auto s) {
      for_each_image([&](i64 at, i64 image, i64 pixel, i64 count) {
        const auto* from = maps.as(s) + image * maps.image_step +
                           channels.begin * maps.channel_step + pixel * maps.pixel_step;
        if (maps.pixel_step != 1) {
          return gather_across(from, maps.pixel_step, count, channels.size(), to + at, step);
        }
        for (i64 c = 0; c < channels.size(); ++c, from += maps.channel_step) {
          convert<T>(to + c * step + at, from, count);
        }
      });
    });
  }

  // From rows `step` apart into some channels of a contiguous tensor with `all`, if there is one.
  // It begins `first` values in.
  void spread(const T* from, i64 step, const Stored& tensor, i64 all, Range channels, i64 first,
              const Stored& bias = {}) const {
    if (!tensor.data) return;
    with_storage<T>(tensor.type, [&](auto s) {
      for_each_image([&](i64 at, i64 image, i64 pixel, i64 count) {
        for (i64 c = channels.begin; c < channels.end; ++c, at += step) {
          auto* to = tensor.as(s) + first + (image * all + c) * plane_ + pixel;
          convert<T>(to, from + at, count, bias.data ? read<1>(bias.as(s) + c)[0] : T(-0.0));
          prefetch<decltype(s)>(to, count, count);  // the next tile's
        }
      });
    });
  }

  // Fills `samples`, as [tap][job.tile], unless they are this offset group's already.
  void locate(i64 group) {
    constexpr int n = kWide<T>;
    if (group == located_) return;
    located_ = group;
    Locator<T, Backward> locator(job_, samples);
    const i64 taps = job_.copies * job_.taps, end = padded;
    const int32_t *window_y = window_y_, *window_x = window_x_, *first_cell = first_cell_;
    const Rows offsets = rows(job_.offset, group, 2 * taps, gathered_);
    const Rows masks =
        job_.mask.data ? rows(job_.mask, group, taps, gathered_ + 2 * taps * job_.tile) : Rows{};
    for (i64 tap = 0, at = 0; tap < taps; ++tap, at += job_.tile) {
      const T *y = offsets.first + 2 * tap * offsets.step, *x = y + offsets.step;
      const T* mask = masks.first ? masks.first + tap * masks.step : nullptr;
      const int32_t tap_y = tap / job_.kernel_width * job_.dilation_y;
      const int32_t tap_x = tap % job_.kernel_width * job_.dilation_x;
      for (i64 p = 0; p < end; p += n) {
        locator.locate(at + p, load<n>(window_y + p) + tap_y, load<n>(window_x + p) + tap_x,
                       load<n>(y + p), load<n>(x + p), mask ? load<n>(mask + p) : Wide<T>{} + 1,
                       load<n>(first_cell + p));
      }
    }
    if constexpr (Backward) touches_edge = locator.touched_edge();
  }

  // Queues what the chunk after `done` will read, if its offsets are within kReach.
  void expect_after(i64 done, Range chunks, const ConvLayout<T>& layout) {
    const bool next = done + 1 == chunks.end;  // it is the next tile's
    const i64 chunk = next ? chunks.begin : done + 1, taps = job_.copies * job_.taps;
    ahead.clear();
    if (const i64 group = layout.first_group(chunk); next || group != layout.first_group(done)) {
      expect(job_.grad, group * layout.group_outputs, layout.chunk_outputs, next * pixels);
    }
    if (const i64 group = chunk * job_.chunk / layout.offset_channels; next || group != located_) {
      expect(job_.offset, 2 * group * taps, 2 * layout.chunk_spans * taps, next * pixels);
      expect(job_.mask, group * taps, layout.chunk_spans * taps, next * pixels);
    }
    constexpr i64 kReach = 2;
    const uintptr_t line = cells_per_line(job_), size = layout.lanes * sizeof(T);
    const uintptr_t run = smaller(window_cell(pixels - 1) - window_cell(0), 1 << 16);
    const uintptr_t corner = window_cell(0) + next * run - kReach * (line + 1);
    const uintptr_t width = run + job_.kernel_width * job_.dilation_x + 2 * kReach;
    const i64 height = smaller(job_.kernel_height * job_.dilation_y + 2 * kReach, 64);
    for (i64 b = chunk * layout.chunk_blocks; b < (chunk + 1) * layout.chunk_blocks; ++b) {
      const uintptr_t at = b * layout.steps.block * sizeof(T) + corner * size;
      for (const void* table : {job_.table, job_.grad_table})
        ahead.add(table, at, width * size, height, line * size);
    }
  }

  PrefetchQueue ahead;
  Samples<T> samples;
  bool touches_edge = false;   // whether any sample is not `valued`
  i64 pixels = 0, padded = 0;  // padded: up to whole vectors, with samples that nobody uses

 private:
  i64 window_cell(i64 p) { return first_cell_[p] + cell_of(job_, window_y_[p], window_x_[p]); }

  void expect(const Maps& maps, i64 first, i64 channels, i64 skip) {
    const i64 size = maps.type == kFull ? sizeof(T) : sizeof(Float16);
    const i64 down = maps.channel_step * size, right = maps.pixel_step * size;
    const i64 at = image_ * maps.image_step * size + first * down + (pixel_ + skip) * right;
    if (maps.pixel_step == 1) return ahead.add(maps.data, at, pixels * size, channels, down);
    ahead.add(maps.data, at, channels * size, pixels, right);
  }

  struct Rows {
    const T* first;
    i64 step;
  };

  // An offset group's channels: in place if they can be read so, else gathered in `spare`.
  INLINE Rows rows(const Maps& maps, i64 group, i64 count, T* spare) const {
    if (maps.type != kFull || maps.pixel_step != 1 || pixel_ + padded > plane_) {
      gather(maps, {group * count, (group + 1) * count}, spare, job_.tile);
      return {spare, job_.tile};
    }
    const i64 at = image_ * maps.image_step + group * count * maps.channel_step + pixel_;
    return {maps.as(T{}) + at, maps.channel_step};
  }

  // From channels_last, in squares. The last of each side overlaps its neighbour.
  template <class S>
  static void gather_across(const S* from, i64 pixel_step, i64 count, i64 channels, T* to,
                            i64 step) {
    constexpr int n = kBlock<T>;
    if (count < n || channels < n) {
      for (i64 c = 0; c < channels; ++c) {
        for (i64 p = 0; p < count; ++p)
          store(to + c * step + p, read<1>(from + p * pixel_step + c));
      }
      return;
    }
    for (i64 pixel = 0; pixel < count; pixel += n) {
      const i64 p = smaller(pixel, count - n);
      for (i64 channel = 0; channel < channels; channel += n) {
        const i64 c = smaller(channel, channels - n);
        Block<T> square[n];
        UNROLL for (int i = 0; i < n; ++i)
          square[i] = read<n>(from + (p + i) * pixel_step + c);
        transpose(square);
        UNROLL for (int i = 0; i < n; ++i)
          store(to + (c + i) * step + p, square[i]);
      }
    }
  }

  const ConvJob& job_;
  const i64 plane_;
  int32_t *const window_y_, *const window_x_, *const first_cell_;
  T* const gathered_;
  i64 image_ = 0, pixel_ = 0, located_ = -1;
};
