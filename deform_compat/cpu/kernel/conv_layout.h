// The convolution's packed buffers, and the copies into and out of them.
#pragma once

#include <string.h>

#include "sampling.h"

// The table is [block of channels][image][cell][lane]. A span is the channels that one chunk
// and one offset group have in common; its last block is filled up with zeros.
// Packed weights are [chunk][output][block][tap][lane]. plan.py computes the same sizes.
template <class T>
struct ConvLayout {
  i64 group_channels, group_outputs, offset_channels;
  i64 span, span_blocks, chunks, chunk_spans, chunk_groups, blocks;
  i64 chunk_outputs, chunk_width;
  i64 chunk;
  Steps steps;

  explicit ConvLayout(const ConvJob& job)
      : group_channels(job.channels / job.groups),
        group_outputs(job.outputs / job.groups),
        offset_channels(job.channels / job.offset_groups),
        span(smaller(job.chunk, offset_channels)),
        span_blocks(divide_up(span, kBlock<T>)),
        chunks(job.channels / job.chunk),
        chunk_spans(job.chunk / span),
        chunk_groups(larger(job.chunk / group_channels, 1)),
        blocks(chunks * chunk_spans * span_blocks),
        chunk_outputs(chunk_groups * group_outputs),
        chunk_width(round_up(chunk_spans * span_blocks * job.taps * kBlock<T>, kWide<T>)),
        chunk(job.chunk),
        steps{kBlock<T>, cells_per_line(job) * kBlock<T>,
              job.images * cells_per_image(job) * kBlock<T>} {}

  i64 first_group(i64 chunk_index) const { return chunk_index * chunk / group_channels; }
  i64 packed_size() const { return chunks * chunk_outputs * chunk_width; }

  Range channels_of(i64 block) const {
    const i64 start = block / span_blocks * span, first = start + block % span_blocks * kBlock<T>;
    return {first, smaller(first + kBlock<T>, start + span)};
  }
};

// Work items are bands of rows of one block of one image.
template <class T>
class TableWorker {
 public:
  TableWorker(const ConvJob& job, Scratch&) : job_(job), layout_(job) {}
  static i64 items(const ConvJob& job) {
    return ConvLayout<T>(job).blocks * job.images * bands(job);
  }

 protected:
  static i64 bands(const ConvJob& job) { return 1 + job.height * job.width / 8192; }

  struct Band {
    Range channels, rows;
    i64 image, start;  // start: of this image and block in the table
  };

  Band band(i64 item) const {
    const i64 count = bands(job_), plane = item / count;
    return {layout_.channels_of(plane / job_.images), part_of(job_.height, item % count, count),
            plane % job_.images, plane * cells_per_image(job_) * kBlock<T>};
  }

  // Calls whole(x) for blocks that cover a row, the last one overlapping, or single(x) if too few.
  template <class Whole, class Single>
  INLINE void cover_row(bool vectors, Whole whole, Single single) const {
    const i64 width = job_.width;
    if (vectors && width >= kBlock<T>) {
      for (i64 x = 0; x < width; x += kBlock<T>) whole(smaller(x, width - kBlock<T>));
    } else {
      for (i64 x = 0; x < width; ++x) single(x);
    }
  }

  const ConvJob job_;
  const ConvLayout<T> layout_;
};

template <class T>
struct PackTable : TableWorker<T> {
  using TableWorker<T>::TableWorker;

  void run(i64 item) const {
    constexpr int n = kBlock<T>;
    const ConvJob& job = this->job_;
    const auto band = this->band(item);
    const i64 count = band.channels.size(), line = this->layout_.steps.down;
    const i64 channel_step = job.channel_step, column_step = job.column_step;
    T* table = static_cast<T*>(job.table) + band.start;
    if (band.rows.begin == 0) memset(table, 0, 2 * line * sizeof(T));
    if (band.rows.end == job.height) memset(table + (job.height + 2) * line, 0, line * sizeof(T));
    for (i64 y = band.rows.begin; y < band.rows.end; ++y) {
      const T* from = static_cast<const T*>(job.input) + band.image * job.image_step +
                      band.channels.begin * channel_step + y * job.row_step;
      T* to = table + cell_of(job, y, 0) * n;
      store(to - n, Block<T>{});
      store(to + job.width * n, Block<T>{});
      const auto whole = [=](i64 x) {
        Block<T> rows[n];
        UNROLL for (int c = 0; c < n; ++c) {
          rows[c] = c < count ? load_block(from + c * channel_step + x) : Block<T>{};
        }
        transpose<T>(rows);
        UNROLL for (int i = 0; i < n; ++i) store(to + (x + i) * n, rows[i]);
      };
      const auto single = [=](i64 x) {
        const T* pixel = from + x * column_step;
        if (channel_step == 1 && count == n) return store(to + x * n, load_block(pixel));
        UNROLL for (int c = 0; c < n; ++c) to[x * n + c] = c < count ? pixel[c * channel_step] : 0;
      };
      this->cover_row(column_step == 1, whole, single);
    }
  }
};

// Sums the pixel parts' copies of grad_table into grad_input.
template <class T>
struct UnpackTable : TableWorker<T> {
  using TableWorker<T>::TableWorker;

  void run(i64 item) const {
    constexpr int n = kBlock<T>;
    const ConvJob& job = this->job_;
    const auto band = this->band(item);
    const i64 count = band.channels.size(), plane = job.height * job.width;
    const i64 copies = job.pixel_parts,
              copy_step = this->layout_.blocks * this->layout_.steps.block;
    for (i64 y = band.rows.begin; y < band.rows.end; ++y) {
      const T* from = static_cast<const T*>(job.grad_table) + band.start + cell_of(job, y, 0) * n;
      T* to = static_cast<T*>(job.grad_input) +
              (band.image * job.channels + band.channels.begin) * plane + y * job.width;
      const auto cell = [=](i64 x) {
        Block<T> sum = load_block(from + x * n);
        for (i64 c = 1; c < copies; ++c) sum += load_block(from + c * copy_step + x * n);
        return sum;
      };
      const auto whole = [=](i64 x) {
        Block<T> rows[n];
        UNROLL for (int i = 0; i < n; ++i) rows[i] = cell(x + i);
        transpose<T>(rows);
        UNROLL for (int c = 0; c < n; ++c) if (c < count) store(to + c * plane + x, rows[c]);
      };
      const auto single = [=](i64 x) {
        const Block<T> sum = cell(x);
        UNROLL for (int c = 0; c < n; ++c) if (c < count) to[c * plane + x] = sum[c];
      };
      this->cover_row(true, whole, single);
    }
  }
};

// Work items are chunks. A chunk of several weight groups is block-diagonal, filled with zeros.
template <class T, bool Pack>
class WeightWorker {
 public:
  WeightWorker(const ConvJob& job, Scratch& scratch)
      : job_(job), layout_(job), places_(scratch.take<i64>(job.chunk)) {
    for (i64 c = 0; places_ && c < job.chunk; ++c) {
      const i64 within = c % layout_.span;
      const i64 block = c / layout_.span * layout_.span_blocks + within / kBlock<T>;
      places_[c] = block * job.taps * kBlock<T> + within % kBlock<T>;
    }
  }
  static i64 items(const ConvJob& job) { return job.channels / job.chunk; }

  void run(i64 chunk) const {
    const i64 taps = job_.taps, width = layout_.chunk_width;
    const i64 count = smaller(job_.chunk, layout_.group_channels);
    const i64 first_output = layout_.first_group(chunk) * layout_.group_outputs;
    const i64 first_channel = chunk * job_.chunk % layout_.group_channels;
    for (i64 row = 0; row < layout_.chunk_outputs; ++row) {
      const i64* places = places_ + row / layout_.group_outputs * count;
      const i64 at = ((first_output + row) * layout_.group_channels + first_channel) * taps;
      T* packed = static_cast<T*>(Pack ? job_.packed_weight : job_.packed_grad_weight) +
                  (chunk * layout_.chunk_outputs + row) * width;
      if constexpr (Pack) {
        const T* weight = static_cast<const T*>(job_.weight) + at;
        memset(packed, 0, width * sizeof(T));
        for (i64 c = 0; c < count; ++c) {
          for (i64 k = 0; k < taps; ++k) packed[places[c] + k * kBlock<T>] = *weight++;
        }
      } else {
        for (i64 part = 1; part < job_.pixel_parts; ++part) {
          for (i64 i = 0; i < width; ++i) packed[i] += packed[part * layout_.packed_size() + i];
        }
        T* grad = static_cast<T*>(job_.grad_weight) + at;
        for (i64 c = 0; c < count; ++c) {
          for (i64 k = 0; k < taps; ++k) *grad++ = packed[places[c] + k * kBlock<T>];
        }
      }
    }
  }

 private:
  const ConvJob job_;
  const ConvLayout<T> layout_;
  i64* const places_;  // of each of a chunk's channels in a packed row
};
