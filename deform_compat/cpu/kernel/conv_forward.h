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
        step_(odd_lines<T>(job.tile)),
        columns_(scratch.take<T>(job.method == kDepthwise ? 0 : job.chunk * job.taps * step_)),
        sums_(scratch.take<T>(
            larger(layout_.group_outputs + kAmxSide, kDepthwiseBlocks * kWide<T>) * step_)),
        spare_(scratch.take<T>(job.chunk * job.taps)) {}
  static i64 items(const ConvJob& job) { return job.pixel_parts * job.output_parts; }

  void run(i64 item) {
    const Range outputs = part_of(job_.outputs, item % job_.output_parts, job_.output_parts);
    const i64 first_channel = outputs.begin / layout_.group_outputs * layout_.group_channels;
    const i64 end_channel = divide_up(outputs.end, layout_.group_outputs) * layout_.group_channels;
    const Range chunks{first_channel / job_.chunk, divide_up(end_channel, job_.chunk)};
    const PixelPart<T> part(job_, item / job_.output_parts);
    for (i64 tile = 0; tile < part.tiles; ++tile) {
      tile_.move_to(part.tile(tile));
      for (i64 chunk = chunks.begin; chunk < chunks.end; ++chunk) {
        if (job_.method == kDepthwise) {
          weigh_chunk(chunk);
        } else {
          sample_chunk(chunk);
          tile_.expect_after(chunk, chunks, layout_);
          multiply_chunk(chunk, outputs);
        }
      }
    }
  }

 private:
  static constexpr int kDepthwiseBlocks = 6;

  void sample_chunk(i64 chunk) {
    const i64 blocks = layout_.chunk_blocks;
    for (i64 block = chunk * blocks; block < (chunk + 1) * blocks; ++block) {
      const Range channels = layout_.channels_of(block);
      tile_.locate(channels.begin / layout_.offset_channels);
      const T* table = static_cast<const T*>(job_.table) + block * layout_.steps.block;
      const i64 first = (channels.begin - chunk * job_.chunk) * job_.taps * step_;
      layout_.with_lanes([&](auto n) {
        with_flag(channels.size() == n, [&](auto full) {
          auto variant = &ConvForward::sample_block<n, full, false>;
          if (job_.copies == 2) variant = &ConvForward::sample_block<n, full, true>;
          if (in_pairs(job_)) variant = &ConvForward::sample_block<n, full, false, kHasPairs<T>>;
          (this->*variant)(table, columns_ + first / (1 + in_pairs(job_)), channels.size());
        });
      });
    }
  }

  // With Paired, each value of the columns is two neighbouring channels in bfloat16.
  template <int n, bool Full, bool Twice, bool Paired = false>
  __attribute__((noinline)) void sample_block(const T* table, T* columns, i64 channels) const {
    constexpr int count = Paired ? n / 2 : n;
    const Samples<T> samples = tile_.samples;
    const Steps steps{Full ? n : layout_.lanes, layout_.steps.down, 0};
    const i64 channel_step = job_.taps * step_, second = job_.taps * job_.tile;
    const auto blend = [&](i64 at) {
      return Blend<T, n>(samples, at).of(table + samples.cell[at] * steps.right, steps);
    };
    for (i64 p = 0; p < tile_.padded; p += n) {
      T* to = columns + p;
      for (i64 at = p, tile = job_.tile, step = step_; at < second; at += tile, to += step) {
        Vector<T, n> rows[n];
        UNROLL for (int i = 0; i < count; ++i) {
          rows[i] = Twice ? blend(at + i) + blend(second + at + i) : blend(at + i);
          if constexpr (Paired) rows[i] = rounded_to_pairs(rows[i], blend(at + i + count));
        }
        Paired ? transpose_runs<count>(rows) : transpose(rows);
        UNROLL for (int c = 0; c < count; ++c) {
          if (Full || c * n / count < channels) store(to + c * channel_step, rows[c]);
        }
      }
    }
  }

  void multiply_chunk(i64 chunk, Range outputs) {
    const i64 packing = in_pairs(job_) ? 2 : 1;
    const i64 row_length = layout_.group_channels / packing * job_.taps;
    const i64 depth = smaller(job_.chunk, layout_.group_channels) / packing * job_.taps;
    const i64 done = chunk * job_.chunk % layout_.group_channels / packing * job_.taps;
    const i64 first_group = layout_.first_group(chunk);
    const T* weights =
        static_cast<const T*>(job_.packed_weight ? job_.packed_weight : job_.weight.data);
    for (i64 g = 0; g < layout_.chunk_groups; ++g) {
      const i64 start = (first_group + g) * layout_.group_outputs;
      const Range rows{larger(start, outputs.begin),
                       smaller(start + layout_.group_outputs, outputs.end)};
      if (rows.size() <= 0) continue;
      const T* weight = weights + rows.begin * row_length + done;
      const T* columns = columns_ + g * depth * step_;
      const Product<T> product{weight, row_length, 1,     columns, step_,
                               sums_,  step_,      depth, done > 0};
      if (job_.method == kPairsOnAmx) {
        if constexpr (sizeof(T) == 4) {
          AmxProduct(layout_.group_outputs, depth)
              .multiply(product, rows.size(), tile_.padded, tile_.ahead);
        }
      } else if (packing == 2) {
        multiply<T, kHasPairs<T>>(product, rows.size(), tile_.padded, tile_.ahead);
      } else {
        const i64 whole =
            job_.tail && tile_.pixels < tile_.padded ? tile_.pixels - job_.tail : tile_.padded;
        multiply(product, rows.size(), whole, tile_.ahead);
        for (i64 p = whole; p < tile_.pixels; ++p) multiply_column(product, rows.size(), p, spare_);
      }
      if (done + depth == row_length) write_output(rows);
    }
  }

  // A depthwise layer has no product to speak of. It sums over taps as it samples.
  void weigh_chunk(i64 chunk) {
    const i64 end = (chunk + 1) * layout_.chunk_blocks;
    for (i64 block = chunk * layout_.chunk_blocks, count; block < end; block += count) {
      tile_.locate(layout_.channels_of(block).begin / layout_.offset_channels);
      const i64 left = layout_.span_blocks - block % layout_.span_blocks;
      count = left == 1 ? 1 : smaller(left / 2 * 2, kDepthwiseBlocks);
      layout_.with_lanes([&](auto n) {
        if (count == 1) this->template weigh<n, 1>(block);
        if (count == 2) this->template weigh<n, 2>(block);
        if (count == 4) this->template weigh<n, 4>(block);
        if (count == kDepthwiseBlocks) this->template weigh<n, kDepthwiseBlocks>(block);
      });
      write_output({layout_.channels_of(block).begin, layout_.channels_of(block + count - 1).end});
    }
  }

  template <int n, int Blocks>
  __attribute__((noinline)) void weigh(i64 block) const {
    const Samples<T> samples = tile_.samples;
    const Steps steps{Blocks > 1 ? n : layout_.lanes, layout_.steps.down, layout_.steps.block};
    const i64 taps = job_.taps, tile = job_.tile;
    const T* table = static_cast<const T*>(job_.table) + block * steps.block;
    const T* weights = static_cast<const T*>(job_.packed_weight) + block * taps * n;
    for (i64 first = 0; first < tile_.padded; first += n) {
      Vector<T, n> rows[Blocks][n];
      for (int i = 0; i < n; ++i) {
        Vector<T, n> sums[Blocks] = {};
        for (i64 tap = 0, at = first + i; tap < taps; ++tap, at += tile) {
          const Blend<T, n> blend(samples, at);
          const T* cell = table + samples.cell[at] * steps.right;
          const T* weight = weights + tap * n;
          UNROLL for (int b = 0; b < Blocks; ++b, cell += steps.block, weight += taps * n) {
            sums[b] += load<n>(weight) * blend.of(cell, steps);
          }
        }
        UNROLL for (int b = 0; b < Blocks; ++b)
          rows[b][i] = sums[b];
      }
      for (int b = 0; b < Blocks; ++b) {
        transpose(rows[b]);
        UNROLL for (int c = 0; c < n; ++c)
          store(sums_ + (b * n + c) * step_ + first, rows[b][c]);
      }
    }
  }

  void write_output(Range rows) const {
    tile_.spread(sums_, step_, job_.output, job_.outputs, rows, 0, job_.bias);
  }

  const ConvJob& job_;
  const ConvLayout<T> layout_;
  ConvTile<T, false> tile_;
  const i64 step_;  // between rows of columns_ and of sums_
  T *const columns_, *const sums_, *const spare_;
};
