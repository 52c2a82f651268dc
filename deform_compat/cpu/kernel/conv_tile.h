// A tile of the convolution: output pixels at consecutive places, which may go on from one image
// into the next. README.h defines the words.
#pragma once

#include "conv_order.h"
#include "conv_sampling.h"

template <class T, int Rank, bool Backward>
class ConvTile {
 public:
  ConvTile(const ConvJob& job, Scratch& scratch)
      : samples(scratch, job.taps * job.tile_pixels),
        job_(job),
        image_pixels_(output_pixels(job)),
        stretches_(scratch.take<Stretch>(job.tile_pixels)),
        windows_(scratch.take<int32_t>(Rank * job.tile_pixels)),
        image_first_cell_(scratch.take<int32_t>(job.tile_pixels)),
        spare_(scratch.take<T>((Rank + 1) * job.taps * job.tile_pixels)) {}

  // Makes this the tile of these places in the run.
  void move_to(Range new_places) {
    places = new_places;
    pixels = places.size();
    padded_pixels = round_up(pixels, kWide<T>);
    located_offset_group_ = kNone;
    stretch_count_ = 0;
    for_each_stretch<Rank>(job_, places,
                           [&](const Stretch& stretch) { stretches_[stretch_count_++] = stretch; });
    for_own_stretches([&](i64 at, const Stretch& stretch) { find_windows(at, stretch); });
    // The padding repeats the last pixel.
    for (i64 pixel = pixels; pixel < padded_pixels; ++pixel) {
      UNROLL for (int axis = 0; axis < Rank; ++axis)
        windows_along(axis)[pixel] = windows_along(axis)[pixels - 1];
      image_first_cell_[pixel] = image_first_cell_[pixels - 1];
    }
  }

  // Fills `samples` from an offset group's offset and mask, unless it holds them already.
  void locate(i64 offset_group) {
    constexpr int lanes = kWide<T>;
    if (offset_group == located_offset_group_) return;
    located_offset_group_ = offset_group;

    // The loop works on local copies, which the compiler need not load again after each store.
    Locator<T, Rank, Backward> locator(job_, samples);
    const i64 taps = job_.taps;
    const i64 tile_pixels = job_.tile_pixels;
    const i64 end = padded_pixels;
    const int32_t* windows = windows_;
    const int32_t* image_first_cell = image_first_cell_;

    const Rows offsets = rows_of(job_.offset, offset_group, Rank * taps, spare_);
    const Rows masks =
        job_.mask.data ? rows_of(job_.mask, offset_group, taps, spare_ + Rank * taps * tile_pixels)
                       : Rows{};
    for (i64 tap = 0, at = 0; tap < taps; ++tap, at += tile_pixels) {
      const T* offset = offsets.first + Rank * tap * offsets.step;
      const T* mask = masks.first ? masks.first + tap * masks.step : nullptr;
      int32_t in_window[Rank];
      find_in_window(tap, in_window);
      for (i64 pixel = 0; pixel < end; pixel += lanes) {
        Indices<T> starts[Rank];
        Wide<T> moves[Rank];
        UNROLL for (int axis = 0; axis < Rank; ++axis) {
          starts[axis] = load<lanes>(windows + axis * tile_pixels + pixel) + in_window[axis];
          moves[axis] = load<lanes>(offset + axis * offsets.step + pixel);
        }
        locator.locate(at + pixel, starts, moves, mask ? load<lanes>(mask + pixel) : Wide<T>{} + 1,
                       load<lanes>(image_first_cell + pixel));
      }
    }
    if constexpr (Backward) has_edge_samples = locator.saw_edge();
  }

  // Copies the tile's pixels of some channels into rows that are `step` apart. Zeros fill each row
  // up to padded_pixels.
  void read_rows(const Maps& maps, Range channels, T* to, i64 step) const {
    for (i64 row = 0; row < channels.size(); ++row) {
      store(to + row * step + padded_pixels - kWide<T>, Wide<T>{});
    }
    with_storage<T>(maps.type, [&](auto stored) {
      for_own_stretches([&](i64 at, const Stretch& stretch) {
        const i64 count = stretch.count;
        const auto* from = maps.as(stored) + stretch.image * maps.image_step +
                           channels.begin * maps.channel_step +
                           stretch.first_pixel * maps.pixel_step;
        if (maps.pixel_step != 1) {
          return read_channels_last(from, maps.pixel_step, count, channels.size(), to + at, step);
        }
        for (i64 row = 0; row < channels.size(); ++row, from += maps.channel_step) {
          convert<T>(to + row * step + at, from, count);
        }
      });
    });
  }

  // The reverse, into a contiguous [image][all_channels][pixel] that begins `start` values into the
  // tensor. An absent tensor gets nothing. A bias must have the tensor's dtype.
  void write_rows(const T* from, i64 step, const Stored& tensor, i64 all_channels, Range channels,
                  i64 start, const Stored& bias = {}) const {
    if (!tensor.data) return;
    with_storage<T>(tensor.type, [&](auto stored) {
      for_own_stretches([&](i64 at, const Stretch& stretch) {
        const i64 count = stretch.count;
        for (i64 channel = channels.begin; channel < channels.end; ++channel, at += step) {
          auto* to = tensor.as(stored) + start +
                     (stretch.image * all_channels + channel) * image_pixels_ + stretch.first_pixel;
          const T plus = bias.data ? read<1>(bias.as(stored) + channel)[0] : T(-0.0);
          convert<T>(to, from + at, count, plus);
          prefetch<decltype(stored)>(to, count, count);  // The next tile will write there.
        }
      });
    });
  }

  Samples<T, Rank> samples;       // as [tap][job.tile_pixels]
  bool has_edge_samples = false;  // whether any has a has_value of 0
  Range places{};
  i64 pixels = 0;
  i64 padded_pixels = 0;  // up to whole wide vectors; nothing uses the padding's samples

 private:
  static constexpr i64 kNone = -1;

  int32_t* windows_along(int axis) const { return windows_ + axis * job_.tile_pixels; }

  // How far a tap lies from the start of its window. The divisions have 32 bits, which is quicker.
  INLINE void find_in_window(uint32_t tap, int32_t (&distances)[Rank]) const {
    UNROLL for (int number = Rank - 1; number > 0; --number) {
      const WindowAxis& axis = axis_of<Rank>(job_, number);
      distances[number] = tap % uint32_t(axis.kernel) * axis.dilation;
      tap /= uint32_t(axis.kernel);
    }
    distances[0] = tap * axis_of<Rank>(job_, 0).dilation;
  }

  // Calls body(at, stretch) for each of the tile's stretches, which begins at `at` in the tile.
  template <class Body>
  INLINE void for_own_stretches(Body body) const {
    for (i64 number = 0, at = 0; number < stretch_count_; at += stretches_[number++].count) {
      body(at, Stretch(stretches_[number]));
    }
  }

  // Notes where the windows of a stretch's pixels begin.
  INLINE void find_windows(i64 at, const Stretch& stretch) const {
    WindowAxis axes[Rank];
    i64 coordinates[Rank];  // of the current pixel, in the output
    i64 rest = stretch.first_pixel;
    UNROLL for (int axis = Rank - 1; axis >= 0; --axis) {
      axes[axis] = axis_of<Rank>(job_, axis);
      coordinates[axis] = rest % axes[axis].out_length;
      rest /= axes[axis].out_length;
    }
    const i64 image_first_cell = stretch.image * cells_per_image(job_);
    for (i64 pixel = at; pixel < at + stretch.count; ++pixel) {
      UNROLL for (int axis = 0; axis < Rank; ++axis)
        windows_along(axis)[pixel] = window_start(axes[axis], coordinates[axis]);
      image_first_cell_[pixel] = image_first_cell;
      UNROLL for (int axis = Rank - 1; axis >= 0; --axis) {
        if (++coordinates[axis] < axes[axis].out_length) break;
        coordinates[axis] = 0;
      }
    }
  }

  struct Rows {
    const T* first;
    i64 step;
  };

  // An offset group's `count` channels of the offset or mask. They are read where they lie if whole
  // vectors of T can be loaded there, and else copied into `spare`.
  INLINE Rows rows_of(const Maps& maps, i64 offset_group, i64 count, T* spare) const {
    const Stretch& first = stretches_[0];
    if (maps.type != kArithmeticType || maps.pixel_step != 1 || stretch_count_ > 1 ||
        first.first_pixel + padded_pixels > image_pixels_) {
      read_rows(maps, {offset_group * count, (offset_group + 1) * count}, spare, job_.tile_pixels);
      return {spare, job_.tile_pixels};
    }
    const i64 at = first.image * maps.image_step + offset_group * count * maps.channel_step +
                   first.first_pixel;
    return {maps.as(T{}) + at, maps.channel_step};
  }

  // Transposes [pixel][channel] into rows, in squares. The last square of each side overlaps its
  // neighbour.
  template <class S>
  static void read_channels_last(const S* from, i64 pixel_step, i64 count, i64 channels, T* to,
                                 i64 step) {
    constexpr int side = kNarrow<T>;
    if (count < side || channels < side) {
      for (i64 channel = 0; channel < channels; ++channel) {
        for (i64 pixel = 0; pixel < count; ++pixel) {
          store(to + channel * step + pixel, read<1>(from + pixel * pixel_step + channel));
        }
      }
      return;
    }
    for (i64 next_pixel = 0; next_pixel < count; next_pixel += side) {
      const i64 pixel = smaller(next_pixel, count - side);
      for (i64 next_channel = 0; next_channel < channels; next_channel += side) {
        const i64 channel = smaller(next_channel, channels - side);
        Narrow<T> square[side];
        UNROLL for (int i = 0; i < side; ++i)
          square[i] = read<side>(from + (pixel + i) * pixel_step + channel);
        transpose(square);
        UNROLL for (int i = 0; i < side; ++i)
          store(to + (channel + i) * step + pixel, square[i]);
      }
    }
  }

  const ConvJob& job_;
  const i64 image_pixels_;  // of the output
  Stretch* const stretches_;
  int32_t* const windows_;           // [axis][pixel]: where each pixel's window begins in the input
  int32_t* const image_first_cell_;  // where each pixel's image begins in a table
  T* const spare_;                   // for an offset group's offset and mask
  i64 stretch_count_ = 0;
  i64 located_offset_group_ = kNone;
};
