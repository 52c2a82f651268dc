// A tile of the convolution: consecutive output pixels, which may go on from one image into the
// next. README.h defines the words.
#pragma once

#include <initializer_list>

#include "conv_sampling.h"
#include "prefetch.h"

template <class T, int Rank, bool Backward>
class ConvTile {
 public:
  ConvTile(const ConvJob& job, Scratch& scratch)
      : samples(scratch, job.taps * job.tile_pixels),
        job_(job),
        image_pixels_(output_pixels(job)),
        windows_(scratch.take<int32_t>(Rank * job.tile_pixels)),
        image_first_cell_(scratch.take<int32_t>(job.tile_pixels)),
        spare_(scratch.take<T>((Rank + 1) * job.taps * job.tile_pixels)) {}

  // Makes this the tile of these output pixels of the run.
  void move_to(Range run_pixels) {
    pixels = run_pixels.size();
    padded_pixels = round_up(pixels, kWide<T>);
    first_image_ = run_pixels.begin / image_pixels_;
    first_pixel_ = run_pixels.begin % image_pixels_;
    located_offset_group_ = kNone;

    WindowAxis axes[Rank];
    i64 place[Rank];  // of the pixel in its image
    for (i64 axis = Rank - 1, rest = first_pixel_; axis >= 0; --axis) {
      axes[axis] = axis_of<Rank>(job_, axis);
      place[axis] = rest % axes[axis].out_length;
      rest /= axes[axis].out_length;
    }
    i64 image = first_image_;
    for (i64 pixel = 0; pixel < padded_pixels; ++pixel) {
      UNROLL for (int axis = 0; axis < Rank; ++axis)
        windows_along(axis)[pixel] = place[axis] * axes[axis].stride - axes[axis].padding;
      image_first_cell_[pixel] = image * cells_per_image(job_);
      if (pixel + 1 >= pixels) continue;  // The padding repeats the last pixel.
      bool carries = true;
      UNROLL for (int axis = Rank - 1; axis >= 0; --axis) {
        carries = carries && ++place[axis] == axes[axis].out_length;
        if (carries) place[axis] = 0;
      }
      if (carries) ++image;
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
      place_in_window(tap, in_window);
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
      for_each_image([&](i64 at, i64 image, i64 first_pixel, i64 count) {
        const auto* from = maps.as(stored) + image * maps.image_step +
                           channels.begin * maps.channel_step + first_pixel * maps.pixel_step;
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
      for_each_image([&](i64 at, i64 image, i64 first_pixel, i64 count) {
        for (i64 channel = channels.begin; channel < channels.end; ++channel, at += step) {
          auto* to = tensor.as(stored) + start + (image * all_channels + channel) * image_pixels_ +
                     first_pixel;
          const T plus = bias.data ? read<1>(bias.as(stored) + channel)[0] : T(-0.0);
          convert<T>(to, from + at, count, plus);
          prefetch<decltype(stored)>(to, count, count);  // The next tile will write there.
        }
      });
    });
  }

  // Fills `ahead` with what the item's next chunk will read. After the last of `chunks`, that is
  // the first one in the next tile. A wrong guess costs only time.
  void expect_chunk_after(i64 done_chunk, Range chunks, const ConvLayout<T>& layout) {
    const bool in_next_tile = done_chunk + 1 == chunks.end;
    const i64 chunk = in_next_tile ? chunks.begin : done_chunk + 1;
    const i64 skipped_pixels = in_next_tile ? pixels : 0;
    ahead.clear();

    const i64 group = layout.first_group_of(chunk);
    if (in_next_tile || group != layout.first_group_of(done_chunk)) {
      expect(job_.grad_output, group * layout.group_outputs, layout.chunk_outputs, skipped_pixels);
    }
    const i64 offset_group = chunk * job_.chunk_channels / layout.offset_group_channels;
    if (in_next_tile || offset_group != located_offset_group_) {
      const i64 taps = job_.taps;
      expect(job_.offset, Rank * offset_group * taps, Rank * layout.chunk_spans * taps,
             skipped_pixels);
      expect(job_.mask, offset_group * taps, layout.chunk_spans * taps, skipped_pixels);
    }
    expect_cells(chunk, in_next_tile, layout);
  }

  PrefetchQueue ahead;
  Samples<T, Rank> samples;       // as [tap][job.tile_pixels]
  bool has_edge_samples = false;  // whether any has a has_value of 0
  i64 pixels = 0;
  i64 padded_pixels = 0;  // up to whole wide vectors; nothing uses the padding's samples

 private:
  static constexpr i64 kNone = -1;

  int32_t* windows_along(int axis) const { return windows_ + axis * job_.tile_pixels; }

  // How far a tap lies from the start of its window. The divisions have 32 bits, which is quicker.
  INLINE void place_in_window(uint32_t tap, int32_t (&place)[Rank]) const {
    UNROLL for (int number = Rank - 1; number > 0; --number) {
      const WindowAxis& axis = axis_of<Rank>(job_, number);
      place[number] = tap % uint32_t(axis.kernel) * axis.dilation;
      tap /= uint32_t(axis.kernel);
    }
    place[0] = tap * axis_of<Rank>(job_, 0).dilation;
  }

  // Calls body(at, image, first_pixel, count) for each image that the tile has pixels of. Those are
  // `count` pixels, which begin at `first_pixel` in the image and at `at` in the tile.
  template <class Body>
  INLINE void for_each_image(Body body) const {
    i64 image = first_image_;
    i64 first_pixel = first_pixel_;
    for (i64 at = 0; at < pixels; ++image) {
      const i64 count = smaller(image_pixels_ - first_pixel, pixels - at);
      body(at, image, first_pixel, count);
      at += count;
      first_pixel = 0;
    }
  }

  struct Rows {
    const T* first;
    i64 step;
  };

  // An offset group's `count` channels of the offset or mask. They are read where they lie if whole
  // vectors of T can be loaded there, and else copied into `spare`.
  INLINE Rows rows_of(const Maps& maps, i64 offset_group, i64 count, T* spare) const {
    if (maps.type != kArithmeticType || maps.pixel_step != 1 ||
        first_pixel_ + padded_pixels > image_pixels_) {
      read_rows(maps, {offset_group * count, (offset_group + 1) * count}, spare, job_.tile_pixels);
      return {spare, job_.tile_pixels};
    }
    const i64 at =
        first_image_ * maps.image_step + offset_group * count * maps.channel_step + first_pixel_;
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

  // Queues the tile's pixels of some channels, moved on by `skipped_pixels`.
  void expect(const Maps& maps, i64 first_channel, i64 channels, i64 skipped_pixels) {
    const i64 value_bytes = maps.type == kArithmeticType ? sizeof(T) : sizeof(Float16);
    const i64 channel_bytes = maps.channel_step * value_bytes;
    const i64 pixel_bytes = maps.pixel_step * value_bytes;
    const i64 at = first_image_ * maps.image_step * value_bytes + first_channel * channel_bytes +
                   (first_pixel_ + skipped_pixels) * pixel_bytes;
    if (maps.pixel_step == 1) {
      ahead.add(maps.data, at, pixels * value_bytes, channels, channel_bytes);
    } else {
      ahead.add(maps.data, at, channels * value_bytes, pixels, pixel_bytes);
    }
  }

  // Queues the cells under the tile's windows in both tables, with a margin for usual offsets.
  // The arithmetic is unsigned, since it may wrap around for a window far outside the image.
  INLINE void expect_cells(i64 chunk, bool in_next_tile, const ConvLayout<T>& layout) {
    constexpr i64 kMargin = 2, kMostCells = 1 << 16, kMostRows = 64;
    const uintptr_t row_cells = cells_per_row(job_);
    const uintptr_t cell_bytes = layout.cell_lanes * sizeof(T);
    const uintptr_t tile_cells = smaller(window_cell(pixels - 1) - window_cell(0), kMostCells);
    const uintptr_t skipped_cells = in_next_tile ? tile_cells : 0;
    const uintptr_t first_cell = window_cell(0) + skipped_cells - kMargin * (row_cells + 1);
    const uintptr_t width = tile_cells + job_.x.kernel * job_.x.dilation + 2 * kMargin;
    const i64 height = smaller(job_.y.kernel * job_.y.dilation + 2 * kMargin, kMostRows);
    const Range slices = slices_near_window(kMargin);
    const i64 first_block = chunk * layout.chunk_blocks;
    for (i64 block = first_block; block < first_block + layout.chunk_blocks; ++block) {
      for (i64 slice = slices.begin; slice < slices.end; ++slice) {
        const uintptr_t cell = first_cell + slice * uintptr_t(cells_per_slice(job_));
        const uintptr_t at = block * layout.steps.block * sizeof(T) + cell * cell_bytes;
        for (const void* table : {job_.table, job_.grad_table}) {
          ahead.add(table, at, width * cell_bytes, height, row_cells * cell_bytes);
        }
      }
    }
  }

  // Those that the first pixel's window covers, with a margin, counted from where it begins.
  INLINE Range slices_near_window(i64 margin) const {
    constexpr i64 kMostSlices = 12;
    if constexpr (Rank == 2) return {0, 1};
    const i64 front = windows_along(0)[0];
    const i64 span = (job_.z.kernel - 1) * job_.z.dilation + 1;
    const i64 begin = larger(-margin, -1 - front);
    return {begin, smaller(smaller(span + margin, job_.z.length + 1 - front), begin + kMostSlices)};
  }

  i64 window_cell(i64 pixel) const {
    const i64 z = Rank == 3 ? windows_along(0)[pixel] : 0;
    const i64 y = windows_along(Rank - 2)[pixel];
    const i64 x = windows_along(Rank - 1)[pixel];
    return image_first_cell_[pixel] + cell_of(job_, z, y, x);
  }

  const ConvJob& job_;
  const i64 image_pixels_;           // of the output
  int32_t* const windows_;           // [axis][pixel]: where each pixel's window begins in the input
  int32_t* const image_first_cell_;  // where each pixel's image begins in a table
  T* const spare_;                   // for an offset group's offset and mask
  i64 first_image_ = 0;
  i64 first_pixel_ = 0;  // in that image
  i64 located_offset_group_ = kNone;
};
