// Where the convolution's cells, chunks, spans, blocks and tiles lie. README.h defines these words,
// and draws them in its sections 3 and 4.
#pragma once

#include "job.h"
#include "product.h"

// The border of zeros is two rows above the image, one below, and one cell on each side. A volume
// also has a slice of zeros in front, and one behind. Each row of its table holds that row of every
// slice, one after another.
constexpr int kRowsAbove = 2;
constexpr int kRowsBelow = 1;
INLINE i64 slices_in_front(const ConvJob& job) { return job.rank == 3 ? 1 : 0; }
INLINE i64 table_slices(const ConvJob& job) { return job.z.length + 2 * slices_in_front(job); }
INLINE i64 table_rows(const ConvJob& job) { return job.y.length + kRowsAbove + kRowsBelow; }

INLINE i64 cells_per_slice_row(const ConvJob& job) { return job.x.length + 2; }
INLINE i64 cells_per_row(const ConvJob& job) {
  return table_slices(job) * cells_per_slice_row(job);
}
INLINE i64 cells_per_image(const ConvJob& job) { return table_rows(job) * cells_per_row(job); }

// The cell of a pixel, counted from its image's first cell.
INLINE i64 cell_of(const ConvJob& job, i64 z, i64 y, i64 x) {
  const i64 in_row = (z + slices_in_front(job)) * cells_per_slice_row(job) + x + 1;
  return (y + kRowsAbove) * cells_per_row(job) + in_row;
}

// The steps from a cell of a table to its neighbours, and to the same cell of the next block.
struct TableSteps {
  i64 right, down, slice, block;

  // From a sample's first corner.
  INLINE i64 to_corner(int corner) const {
    return corner / 4 * slice + corner / 2 % 2 * down + corner % 2 * right;
  }
};

// The number of cells from a sample's first corner to another one.
INLINE i64 cells_to_corner(const ConvJob& job, int corner) {
  return TableSteps{1, cells_per_row(job), cells_per_slice_row(job), /*block=*/0}.to_corner(corner);
}

INLINE i64 cells_to_last_corner(const ConvJob& job) {
  return cells_to_corner(job, (1 << job.rank) - 1);
}

// The sizes that follow from a job. A name such as chunk_spans means the spans in one chunk.
template <class T>
struct ConvLayout {
  i64 group_channels;
  i64 group_outputs;
  i64 offset_group_channels;
  i64 span_channels;
  i64 block_lanes;
  i64 span_blocks;
  i64 chunks;  // in all
  i64 chunk_spans;
  i64 chunk_groups;  // 1 also where a group has several chunks
  i64 chunk_blocks;
  i64 blocks;         // in all
  i64 chunk_outputs;  // those that read the chunk's channels
  // The length of a row of [block][tap][lane] for one chunk, with padding. The backward's columns
  // have such a row for each pixel, and its packed weight has one for each output.
  i64 chunk_width;
  i64 chunk_channels;
  i64 cell_lanes;  // block_lanes, or fewer in a thin table
  TableSteps steps;

  explicit ConvLayout(const ConvJob& job) {
    group_channels = job.channels / job.groups;
    group_outputs = job.outputs / job.groups;
    offset_group_channels = job.channels / job.offset_groups;

    span_channels = smaller(job.chunk_channels, offset_group_channels);
    block_lanes = span_channels % kWide<T> == 0 ? kWide<T> : kNarrow<T>;
    span_blocks = divide_up(span_channels, block_lanes);

    chunks = job.channels / job.chunk_channels;
    chunk_spans = job.chunk_channels / span_channels;
    chunk_groups = larger(job.chunk_channels / group_channels, 1);
    chunk_blocks = chunk_spans * span_blocks;
    blocks = chunks * chunk_blocks;
    chunk_outputs = chunk_groups * group_outputs;
    chunk_width = padded_width(chunk_blocks * job.taps * block_lanes);
    chunk_channels = job.chunk_channels;

    cell_lanes = 2 * span_channels <= kNarrow<T> ? span_channels : block_lanes;
    steps.right = cell_lanes;
    steps.down = cells_per_row(job) * cell_lanes;
    steps.slice = cells_per_slice_row(job) * cell_lanes;
    steps.block = job.images * cells_per_image(job) * cell_lanes;
  }

  bool is_thin() const { return cell_lanes < kNarrow<T>; }

  // For a hot loop that knows cell_lanes as it is compiled.
  INLINE TableSteps steps_with(i64 known_cell_lanes) const {
    return {known_cell_lanes, steps.down, steps.slice, steps.block};
  }

  // 1 also where a chunk has several offset groups.
  i64 offset_group_chunks() const { return larger(offset_group_channels / chunk_channels, 1); }

  i64 first_group_of(i64 chunk) const { return chunk * chunk_channels / group_channels; }

  Range channels_of(i64 block) const {
    const i64 span_begin = block / span_blocks * span_channels;
    const i64 begin = span_begin + block % span_blocks * block_lanes;
    return {begin, smaller(begin + block_lanes, span_begin + span_channels)};
  }

  // The backward's packed weight is [chunk][output][block][tap][lane], and so is its gradient.
  i64 packed_weight_size() const { return chunks * chunk_outputs * chunk_width; }

  // Calls body with block_lanes as a compile-time constant.
  template <class Body>
  INLINE void with_block_lanes(Body body) const {
    if (block_lanes == kWide<T>) return body(std::integral_constant<int, kWide<T>>{});
    body(std::integral_constant<int, kNarrow<T>>{});
  }

 private:
  // A long row fills whole cache lines, or the product would touch twice as many.
  static i64 padded_width(i64 width) {
    constexpr i64 kLongRow = 64;
    return round_up(width, width > kLongRow ? kValuesInLine<T> : kWide<T>);
  }
};

// One pixel part, and its tiles. Its pixels are given by their places in the run.
template <class T>
class PixelPart {
 public:
  // Parts and tiles begin at multiples of `unit_pixels_` pixels, so that only the run's last vector
  // is partly empty. That is a panel's width if it divides a tile and leaves the parts even enough,
  // and else one wide vector. A part may be empty, and then it has no tiles.
  PixelPart(const ConvJob& job, i64 part) {
    constexpr i64 panel = kPanelVectors * kWide<T>;
    const i64 total = job.images * output_pixels(job);
    const bool in_panels = job.tile_pixels % panel == 0 && total >= 8 * panel * job.pixel_parts;
    unit_pixels_ = in_panels ? panel : kWide<T>;
    units_ = part_of(divide_up(total, unit_pixels_), part, job.pixel_parts);
    pixels = {smaller(units_.begin * unit_pixels_, total),
              smaller(units_.end * unit_pixels_, total)};
    tiles = divide_up(units_.size() * unit_pixels_, job.tile_pixels);
  }

  Range places_of_tile(i64 tile) const {
    const Range units = part_of(units_.size(), tile, tiles);
    return {pixels.begin + units.begin * unit_pixels_,
            smaller(pixels.begin + units.end * unit_pixels_, pixels.end)};
  }

  Range pixels;
  i64 tiles;

 private:
  i64 unit_pixels_;
  Range units_;
};
