// The convolution's packed buffers, and the copies into and out of them.
#pragma once

#include "amx.h"
#include "conv_sampling.h"

// The table is [block of channels][image][cell][lane]. A span is the channels that one chunk
// and one offset group have in common; its last block is filled up with zeros. A block is the
// widest vector if the span is a multiple of that. A span of half a block or less is thin: its
// cells have only its own lanes, so a load brings the next cells' too. The backward's packed
// weights are [chunk][output][block][tap][lane].
template <class T>
struct ConvLayout {
  i64 group_channels, group_outputs, offset_channels;
  i64 span, block_lanes, span_blocks, chunks, chunk_spans, chunk_groups, chunk_blocks, blocks;
  i64 chunk_outputs, chunk_width;
  i64 chunk, lanes;
  Steps steps;

  explicit ConvLayout(const ConvJob& job)
      : group_channels(job.channels / job.groups),
        group_outputs(job.outputs / job.groups),
        offset_channels(job.channels / job.offset_groups),
        span(smaller(job.chunk, offset_channels)),
        block_lanes(span % kWide<T> ? kBlock<T> : kWide<T>),
        span_blocks(divide_up(span, block_lanes)),
        chunks(job.channels / job.chunk),
        chunk_spans(job.chunk / span),
        chunk_groups(larger(job.chunk / group_channels, 1)),
        chunk_blocks(chunk_spans * span_blocks),
        blocks(chunks * chunk_blocks),
        chunk_outputs(chunk_groups * group_outputs),
        chunk_width(padded_width(chunk_blocks * job.taps * block_lanes)),
        chunk(job.chunk),
        lanes(2 * span <= kBlock<T> ? span : block_lanes),
        steps{lanes, cells_per_line(job) * lanes, job.images * cells_per_image(job) * lanes} {}

  // Calls body with block_lanes as a constant.
  template <class Body>
  INLINE void with_lanes(Body body) const {
    if (block_lanes == kWide<T>) return body(std::integral_constant<int, kWide<T>>{});
    body(std::integral_constant<int, kBlock<T>>{});
  }

  // A long row fills whole cache lines, or the product would touch twice as many.
  static i64 padded_width(i64 width) {
    return round_up(width, width > 64 ? 64 / sizeof(T) : kWide<T>);
  }

  i64 first_group(i64 chunk_index) const { return chunk_index * chunk / group_channels; }
  i64 packed_size() const { return chunks * chunk_outputs * chunk_width; }

  Range channels_of(i64 block) const {
    const i64 start = block / span_blocks * span, first = start + block % span_blocks * block_lanes;
    return {first, smaller(first + block_lanes, start + span)};
  }
};

template <class T>
i64 table_bytes(const ConvJob& job) {
  const ConvLayout<T> layout(job);
  return (layout.blocks * layout.steps.block + kBlock<T>)*sizeof(T);  // with the last load's rest
}

template <class T>
i64 backward_weight_bytes(const ConvJob& job) {
  return ConvLayout<T>(job).packed_size() * sizeof(T);
}

// Zero if the forward can read the weight as it is.
template <class T>
i64 forward_weight_bytes(const ConvJob& job) {
  const ConvLayout<T> layout(job);
  const i64 rows = job.outputs + (job.method == kPairsOnAmx ? kAmxSide : 0);
  const i64 values = rows * layout.group_channels * job.taps;
  if (job.method == kDepthwise) return layout.blocks * job.taps * layout.block_lanes * sizeof(T);
  if (in_pairs(job)) return values * sizeof(Bfloat16);
  return job.weight.type == kFull && job.weight.pixel_step == 1 ? 0 : values * sizeof(T);
}

// One of the job's parts of the output pixels of all its images, cut into tiles.
template <class T>
struct PixelPart {
  i64 unit, tiles;
  Range units, pixels;

  PixelPart(const ConvJob& job, i64 part) {
    constexpr i64 panel = kPanelVectors * kWide<T>;
    const i64 total = job.images * job.out_height * job.out_width;
    unit = job.tile % panel == 0 && total >= 8 * panel * job.pixel_parts ? panel : kWide<T>;
    units = part_of(divide_up(total, unit), part, job.pixel_parts);
    pixels = {smaller(units.begin * unit, total), smaller(units.end * unit, total)};
    tiles = divide_up(units.size() * unit, job.tile);
  }

  Range tile(i64 index) const {
    const Range mine = part_of(units.size(), index, tiles);
    return {pixels.begin + mine.begin * unit, smaller(pixels.begin + mine.end * unit, pixels.end)};
  }
};

// Work items are bands of rows of one image.
template <class T>
class TableWorker {
 public:
  TableWorker(const ConvJob& job, Scratch&) : job_(job), layout_(job) {}
  static i64 items(const ConvJob& job) { return job.images * bands(job) * block_parts(job); }

 protected:
  static i64 bands(const ConvJob& job) {
    return smaller(1 + job.height * job.width / 4096, larger(job.height, 1));
  }
  static i64 block_parts(const ConvJob& job) { return divide_up(ConvLayout<T>(job).blocks, 4); }

  struct Band {
    Range blocks, rows;
    i64 image;
  };

  Band band(i64 item) const {
    const i64 count = bands(job_), parts = block_parts(job_);
    return {part_of(layout_.blocks, item % parts, parts),
            part_of(job_.height, item / parts % count, count), item / parts / count};
  }

  T* line_of(void* table, i64 block, i64 image, i64 y) const {
    const i64 cell = image * cells_per_image(job_) + cell_of(job_, y, 0);
    return static_cast<T*>(table) + block * layout_.steps.block + cell * layout_.lanes;
  }

  // Calls whole(x, lane) for squares that cover a row of cells, the last ones overlapping, or
  // single(x, lane) if the row is too short.
  template <class Whole, class Single>
  INLINE void cover_row(bool vectors, Whole whole, Single single) const {
    constexpr int n = kBlock<T>;
    const i64 width = job_.width, lanes = layout_.lanes;
    const bool in_squares = vectors && width >= n;
    for (i64 x = 0; x < width; x += in_squares ? n : 1) {
      for (i64 lane = 0; lane < lanes; lane += n)
        in_squares ? whole(smaller(x, width - n), lane) : single(x, lane);
    }
  }

  const ConvJob& job_;
  const ConvLayout<T> layout_;
};

template <class T>
struct PackTable : TableWorker<T> {
  using TableWorker<T>::TableWorker;

  void run(i64 item) const {
    const ConvJob& job = this->job_;
    const auto band = this->band(item);
    const i64 line = this->layout_.steps.down;
    for (i64 block = band.blocks.begin; block < band.blocks.end; ++block) {
      const auto clear = [&](i64 y, i64 lines) {
        memset(this->line_of(job.table, block, band.image, y) - this->layout_.lanes, 0,
               lines * line * sizeof(T));
      };
      if (band.rows.begin == 0) clear(-2, 2);
      if (band.rows.end == job.height) clear(job.height, 1);
    }
    // In the order of the input's memory.
    const bool planar = job.input.pixel_step == 1;
    const Range outer = planar ? band.blocks : band.rows, inner = planar ? band.rows : band.blocks;
    with_storage<T>(job.input.type, [&](auto s) {
      for (i64 i = outer.begin; i < outer.end; ++i) {
        for (i64 j = inner.begin; j < inner.end; ++j) {
          pack_row(job.input.as(s), planar ? i : j, band.image, planar ? j : i);
        }
      }
    });
  }

 private:
  template <class S>
  void pack_row(const S* input, i64 block, i64 image, i64 y) const {
    constexpr int n = kBlock<T>;
    const ConvJob& job = this->job_;
    const Range channels = this->layout_.channels_of(block);
    const i64 count = smaller(channels.size(), n), lanes = this->layout_.lanes;
    const i64 channel_step = job.input.channel_step, pixel_step = job.input.pixel_step;
    const S* from = input + image * job.input.image_step + channels.begin * channel_step +
                    y * job.width * pixel_step;
    T* to = this->line_of(job.table, block, image, y);
    memset(to - lanes, 0, lanes * sizeof(T));
    memset(to + job.width * lanes, 0, lanes * sizeof(T));
    if (channel_step == 1 && channels.size() == lanes) {
      for (i64 x = job.width; x > 0; --x, to += lanes, from += pixel_step)
        convert<T>(to, from, lanes);
      return;
    }
    const auto whole = [=](i64 x, i64 lane) __attribute__((always_inline)) {
      Block<T> rows[n];
      UNROLL for (int c = 0; c < n; ++c) {
        rows[c] = c < count ? read<n>(from + (lane + c) * channel_step + x) : Block<T>{};
      }
      transpose(rows);
      UNROLL for (int i = 0; i < n; ++i)
        store(to + (x + i) * lanes + lane, rows[i]);
    };
    const auto single = [=](i64 x, i64 lane) {
      const S* pixel = from + x * pixel_step + lane * channel_step;
      T* cell = to + x * lanes + lane;
      if (lanes >= n) store(cell, Block<T>{});
      for (i64 c = 0; c < count; ++c) store(cell + c, read<1>(pixel + c * channel_step));
    };
    this->cover_row(pixel_step == 1 && lanes >= n, whole, single);
  }
};

// From grad_table to grad_input.
template <class T>
struct UnpackTable : TableWorker<T> {
  using TableWorker<T>::TableWorker;

  void run(i64 item) const {
    const auto band = this->band(item);
    with_storage<T>(this->job_.grad_input.type, [&](auto s) {
      for (i64 block = band.blocks.begin; block < band.blocks.end; ++block) {
        for (i64 y = band.rows.begin; y < band.rows.end; ++y) {
          unpack_row(this->job_.grad_input.as(s), block, band.image, y);
        }
      }
    });
  }

 private:
  template <class S>
  void unpack_row(S* grad, i64 block, i64 image, i64 y) const {
    constexpr int n = kBlock<T>;
    const ConvJob& job = this->job_;
    const Range channels = this->layout_.channels_of(block);
    const i64 count = smaller(channels.size(), n), lanes = this->layout_.lanes;
    const i64 plane = job.height * job.width;
    const T* from = this->line_of(job.grad_table, block, image, y);
    S* to = grad + (image * job.channels + channels.begin) * plane + y * job.width;
    const auto whole = [=](i64 x, i64 lane) __attribute__((always_inline)) {
      Block<T> rows[n];
      UNROLL for (int i = 0; i < n; ++i)
        rows[i] = load_block(from + (x + i) * lanes + lane);
      transpose(rows);
      UNROLL for (int c = 0; c < n; ++c)
        if (c < count) write(to + (lane + c) * plane + x, rows[c]);
    };
    const auto single = [=](i64 x, i64 lane) {
      for (i64 c = lane; c < lane + count; ++c)
        write(to + c * plane + x, load<1>(from + x * lanes + c));
    };
    this->cover_row(lanes >= n, whole, single);
  }
};
