// For each tile of pixels and chunk of channels: sample into columns of [channel][tap][pixel],
// then multiply. In that order the weight needs no packing, the result is NCHW already, and
// vectors are full however few channels a weight group has.
#pragma once

#include "conv_tile.h"

template <class T>
class ConvForward {
 public:
  ConvForward(const ConvJob& job, Scratch& scratch)
      : job_(job),
        layout_(job),
        tile_(job, scratch),
        step_(job.tile),
        columns_(scratch.take<T>(job.chunk * job.taps * step_)),
        sums_(scratch.take<T>(layout_.group_outputs * step_)),
        spare_(scratch.take<T>(job.chunk * job.taps)) {}
  static i64 items(const ConvJob& job) { return job.pixel_parts * job.output_parts; }

  void run(i64 item) {
    const Range outputs = part_of(job_.outputs, item % job_.output_parts, job_.output_parts);
    const i64 first_channel = outputs.begin / layout_.group_outputs * layout_.group_channels;
    const i64 end_channel = divide_up(outputs.end, layout_.group_outputs) * layout_.group_channels;
    tile_.for_each_in(item / job_.output_parts, [&] {
      for (i64 chunk = first_channel / job_.chunk; chunk * job_.chunk < end_channel; ++chunk) {
        sample_chunk(chunk);
        multiply_chunk(chunk, outputs);
      }
    });
  }

 private:
  void sample_chunk(i64 chunk) {
    const i64 blocks = layout_.chunk_spans * layout_.span_blocks;
    for (i64 block = chunk * blocks; block < (chunk + 1) * blocks; ++block) {
      const Range channels = layout_.channels_of(block);
      tile_.locate(channels.begin / layout_.offset_channels);
      const T* table = static_cast<const T*>(job_.table) + block * layout_.steps.block;
      T* columns = columns_ + (channels.begin - chunk * job_.chunk) * job_.taps * step_;
      if (channels.size() == kBlock<T>) {
        sample_block<true>(table, columns, kBlock<T>);
      } else {
        sample_block<false>(table, columns, channels.size());
      }
    }
  }

  template <bool Full>
  __attribute__((noinline)) void sample_block(const T* table, T* columns, i64 channels) const {
    constexpr int n = kBlock<T>;
    const Samples<T> samples = tile_.samples;
    const Steps steps{n, layout_.steps.down, 0};
    const i64 channel_step = job_.taps * step_;
    for (i64 tap = 0; tap < job_.taps; ++tap) {
      T* to = columns + tap * step_;
      for (i64 at = tap * job_.tile, end = at + tile_.padded; at < end; at += n, to += n) {
        Block<T> rows[n];
        UNROLL for (int i = 0; i < n; ++i) {
          rows[i] = Blend<T>(samples, at + i).of(table + i64{samples.cell[at + i]} * n, steps);
        }
        transpose<T>(rows);
        UNROLL for (int c = 0; c < n; ++c) {
          if (Full || c < channels) store(to + c * channel_step, rows[c]);
        }
      }
    }
  }

  void multiply_chunk(i64 chunk, Range outputs) {
    const i64 row_length = layout_.group_channels * job_.taps;
    const i64 depth = smaller(job_.chunk, layout_.group_channels) * job_.taps;
    const i64 done = chunk * job_.chunk % layout_.group_channels * job_.taps;
    const i64 first_group = layout_.first_group(chunk);
    for (i64 g = 0; g < layout_.chunk_groups; ++g) {
      const i64 start = (first_group + g) * layout_.group_outputs;
      const Range rows{larger(start, outputs.begin),
                       smaller(start + layout_.group_outputs, outputs.end)};
      if (rows.size() <= 0) continue;
      const T* weight = static_cast<const T*>(job_.weight) + rows.begin * row_length + done;
      const T* columns = columns_ + g * depth * step_;
      const Product<T> product{weight, row_length, 1,     columns, step_,
                               sums_,  step_,      depth, done > 0};
      const i64 whole =
          job_.tail && tile_.pixels < tile_.padded ? tile_.pixels - job_.tail : tile_.padded;
      multiply(product, rows.size(), whole);
      for (i64 p = whole; p < tile_.pixels; ++p) multiply_column(product, rows.size(), p, spare_);
      if (done + depth == row_length) write_output(rows);
    }
  }

  void write_output(Range rows) const {
    const T* biases = static_cast<const T*>(job_.bias);
    const i64 plane = job_.out_height * job_.out_width;
    tile_.for_each_image(job_.outputs, [&](i64 at, i64 start, i64 count) {
      for (i64 row = rows.begin; row < rows.end; ++row) {
        const T* __restrict from = sums_ + (row - rows.begin) * step_ + at;
        T* __restrict to = static_cast<T*>(job_.output) + start + row * plane;
        const T bias = biases ? biases[row] : 0;
        for (i64 p = 0; p < count; ++p) to[p] = from[p] + bias;
      }
    });
  }

  const ConvJob job_;
  const ConvLayout<T> layout_;
  ConvTile<T, false> tile_;
  const i64 step_;  // between rows of columns_ and of sums_
  T *const columns_, *const sums_, *const spare_;
};
