// Guesses what an item's next chunk will read, so that the products can prefetch it. A wrong guess
// costs only time. README.h defines the words.
#pragma once

#include <initializer_list>

#include "conv_layout.h"
#include "conv_order.h"
#include "prefetch.h"

template <class T, int Rank>
class Lookahead {
 public:
  Lookahead(const ConvJob& job, const ConvLayout<T>& layout) : job_(job), layout_(layout) {}

  // Fills the queue. After the last of `chunks` comes the first one in the next tile.
  void expect_chunk_after(i64 done_chunk, Range chunks, Range tile_places) {
    queue.clear();
    const bool in_next_tile = done_chunk + 1 == chunks.end;
    const i64 chunk = in_next_tile ? chunks.begin : done_chunk + 1;
    const i64 all_places = job_.images * output_pixels(job_);
    const Range next_tile{tile_places.end,
                          smaller(tile_places.end + tile_places.size(), all_places)};
    const Range places = in_next_tile ? next_tile : tile_places;
    if (places.size() == 0) return;

    const i64 group = layout_.first_group_of(chunk);
    if (in_next_tile || group != layout_.first_group_of(done_chunk)) {
      expect_maps(job_.grad_output, group * layout_.group_outputs, layout_.chunk_outputs, places);
    }
    const i64 first_channel = chunk * job_.chunk_channels;
    if (in_next_tile || first_channel % layout_.offset_group_channels == 0) {
      const i64 first_tap = first_channel / layout_.offset_group_channels * job_.taps;
      const i64 taps = layout_.chunk_spans * job_.taps;
      expect_maps(job_.offset, Rank * first_tap, Rank * taps, places);
      expect_maps(job_.mask, first_tap, taps, places);
    }
    if constexpr (Rank == 2) {
      expect_cells_of_image(chunk, places);
    } else {
      expect_cells_of_volume(chunk, places);
    }
  }

  PrefetchQueue queue;

 private:
  static constexpr i64 kMargin = 2;  // around a window, for usual offsets

  void expect_maps(const Maps& maps, i64 first_channel, i64 channels, Range places) {
    if (!maps.data) return;
    const i64 value_bytes = maps.type == kArithmeticType ? sizeof(T) : sizeof(Float16);
    const i64 channel_bytes = maps.channel_step * value_bytes;
    const i64 pixel_bytes = maps.pixel_step * value_bytes;
    for_each_stretch<Rank>(job_, places, [&](const Stretch& stretch) {
      const i64 at = stretch.image * maps.image_step * value_bytes + first_channel * channel_bytes +
                     stretch.first_pixel * pixel_bytes;
      if (maps.pixel_step == 1) {
        queue.add(maps.data, at, stretch.count * value_bytes, channels, channel_bytes);
      } else {
        queue.add(maps.data, at, channels * value_bytes, stretch.count, pixel_bytes);
      }
    });
  }

  // The cells from the first window to the last one, in each row that a window covers.
  // The arithmetic is unsigned, since it may wrap around for a window far outside the image.
  void expect_cells_of_image(i64 chunk, Range places) {
    constexpr i64 kMostCells = 1 << 16, kMostRows = 64;
    const i64 first_window = window_cell(places.begin);
    const uintptr_t tile_cells = smaller(window_cell(places.end - 1) - first_window, kMostCells);
    const uintptr_t first_cell = first_window - kMargin * (cells_per_row(job_) + 1);
    const uintptr_t width = tile_cells + job_.x.kernel * job_.x.dilation + 2 * kMargin;
    const i64 height = smaller(job_.y.kernel * job_.y.dilation + 2 * kMargin, kMostRows);
    expect_rectangle(chunk, first_cell, width, height);
  }

  // Where an image's window begins.
  i64 window_cell(i64 place) const {
    const Stretch stretch = stretch_from<2>(job_, place);
    const i64 y = window_start(job_.y, stretch.first_pixel / job_.x.out_length);
    const i64 x = window_start(job_.x, stretch.first_pixel % job_.x.out_length);
    return stretch.image * cells_per_image(job_) + cell_of(job_, 0, y, x);
  }

  // The box around each patch's windows, unless it is too large for the cache.
  void expect_cells_of_volume(i64 chunk, Range places) {
    constexpr i64 kMostCells = 1 << 13;
    for (i64 place = places.begin; place < places.end;) {
      const Patch patch = patch_at(job_, place);
      place = patch.places.end;
      const Range slices = reach_of(job_.z, {patch.z, patch.z + 1});
      const Range rows = reach_of(job_.y, patch.rows);
      const Range columns = reach_of(job_.x, patch.columns);
      const i64 cells = slices.size() * rows.size() * columns.size();
      if (cells == 0 || cells > kMostCells) continue;
      for (i64 z = slices.begin; z < slices.end; ++z) {
        const i64 in_image = cell_of(job_, z, rows.begin, columns.begin);
        expect_rectangle(chunk, patch.image * cells_per_image(job_) + in_image, columns.size(),
                         rows.size());
      }
    }
  }

  // What the windows of these outputs cover along one axis, as far as the table's border.
  static Range reach_of(const WindowAxis& axis, Range outputs) {
    const i64 last_tap = window_start(axis, outputs.end - 1) + (axis.kernel - 1) * axis.dilation;
    const i64 begin = larger(window_start(axis, outputs.begin) - kMargin, -1);
    return {begin, larger(smaller(last_tap + kMargin, axis.length) + 1, begin)};
  }

  // In each of the chunk's blocks, and in both tables.
  void expect_rectangle(i64 chunk, uintptr_t first_cell, uintptr_t width, i64 height) {
    const uintptr_t cell_bytes = layout_.cell_lanes * sizeof(T);
    const i64 first_block = chunk * layout_.chunk_blocks;
    for (i64 block = first_block; block < first_block + layout_.chunk_blocks; ++block) {
      const uintptr_t at = block * layout_.steps.block * sizeof(T) + first_cell * cell_bytes;
      for (const void* table : {job_.table, job_.grad_table}) {
        queue.add(table, at, width * cell_bytes, height, layout_.steps.down * sizeof(T));
      }
    }
  }

  const ConvJob& job_;
  const ConvLayout<T>& layout_;
};
