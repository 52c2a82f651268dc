// The convolution's forward. README.h defines the words.
//
// For each tile and chunk, it samples into columns of [channel][tap][pixel] and multiplies the
// weight by them. In that order the weight needs no packing, the result is NCHW already, and the
// vectors are full however few channels a group has.
#pragma once

#include "amx.h"
#include "conv_lookahead.h"
#include "conv_tile.h"

template <class T, int Rank>
class ConvForward {
 public:
  ConvForward(const ConvJob& job, Scratch& scratch)
      : job_(job),
        layout_(job),
        tile_(job, scratch),
        ahead_(job, layout_),
        row_step_(odd_lines<T>(job.tile_pixels)),
        columns_(scratch.take<T>(
            job.method == kDepthwise ? 0 : job.chunk_channels * job.taps * row_step_)),
        sums_(scratch.take<T>(
            larger(layout_.group_outputs + kAmxSide, kDepthwiseBlocks * kWide<T>) * row_step_)),
        spare_(scratch.take<T>(job.chunk_channels * job.taps)) {}

  // Items are numbered as [pixel part][output part].
  static i64 items(const ConvJob& job) { return job.pixel_parts * job.output_parts; }

  void run(i64 item) {
    const Range outputs = part_of(job_.outputs, item % job_.output_parts, job_.output_parts);
    const Range chunks = chunks_read_by(outputs);
    const PixelPart<T> part(job_, item / job_.output_parts);
    for (i64 tile = 0; tile < part.tiles; ++tile) {
      tile_.move_to(part.places_of_tile(tile));
      for (i64 chunk = chunks.begin; chunk < chunks.end; ++chunk) {
        if (job_.method == kDepthwise) {
          run_depthwise_chunk(chunk);
        } else {
          sample_chunk(chunk);
          ahead_.expect_chunk_after(chunk, chunks, tile_.places);
          multiply_chunk(chunk, outputs);
        }
      }
    }
  }

 private:
  static constexpr int kDepthwiseBlocks = 6;  // the most whose sums are held in registers

  INLINE Range chunks_read_by(Range outputs) const {
    const i64 first_channel = outputs.begin / layout_.group_outputs * layout_.group_channels;
    const i64 end_channel = divide_up(outputs.end, layout_.group_outputs) * layout_.group_channels;
    return {first_channel / job_.chunk_channels, divide_up(end_channel, job_.chunk_channels)};
  }

  // In pairs, two neighbouring channels share each value of the columns and of the weight.
  INLINE i64 channels_per_value() const { return in_pairs(job_) ? 2 : 1; }

  void sample_chunk(i64 chunk) {
    const i64 blocks = layout_.chunk_blocks;
    for (i64 block = chunk * blocks; block < (chunk + 1) * blocks; ++block) {
      const Range channels = layout_.channels_of(block);
      tile_.locate(channels.begin / layout_.offset_group_channels);
      const T* table = static_cast<const T*>(job_.table) + block * layout_.steps.block;
      const i64 at = (channels.begin - chunk * job_.chunk_channels) * job_.taps * row_step_;
      T* columns = columns_ + at / channels_per_value();
      layout_.with_block_lanes([&](auto lanes) {
        with_flag(channels.size() == lanes, [&](auto is_full) {
          this->template pick_sample_block<lanes, is_full>(table, columns, channels.size());
        });
      });
    }
  }

  template <int Lanes, bool Full>
  INLINE void pick_sample_block(const T* table, T* columns, i64 channels) const {
    if (in_pairs(job_)) {
      sample_block<Lanes, Full, kHasPairs<T>>(table, columns, channels);
    } else {
      sample_block<Lanes, Full, /*Paired=*/false>(table, columns, channels);
    }
  }

  // A blend gives one pixel's channels, but the columns want one channel's pixels. So this blends
  // as many pixels as the block has lanes, and transposes them. A Full block has no empty lanes.
  template <int Lanes, bool Full, bool Paired>
  NOINLINE void sample_block(const T* table, T* columns, i64 channels) const {
    constexpr int rows = Paired ? Lanes / 2 : Lanes;  // of the columns, for each tap
    const Samples<T, Rank> samples = tile_.samples;
    const TableSteps steps = layout_.steps_with(Full ? Lanes : layout_.cell_lanes);
    const i64 channel_step = job_.taps * row_step_;
    const i64 all_samples = job_.taps * job_.tile_pixels;
    const auto blend = [&](i64 at) {
      const CornerWeights<T, Lanes, Rank> weights(samples, at);
      return weights.blend(table + samples.cell[at] * steps.right, steps);
    };
    for (i64 pixel = 0; pixel < tile_.padded_pixels; pixel += Lanes) {
      T* to = columns + pixel;
      const i64 tile_pixels = job_.tile_pixels;
      const i64 row_step = row_step_;
      // This loop goes through the taps.
      for (i64 at = pixel; at < all_samples; at += tile_pixels, to += row_step) {
        Vector<T, Lanes> vectors[Lanes];
        UNROLL for (int i = 0; i < rows; ++i) {
          vectors[i] = blend(at + i);
          if constexpr (Paired) vectors[i] = rounded_to_pairs(vectors[i], blend(at + i + rows));
        }
        if constexpr (Paired) {
          transpose_squares<rows>(vectors);
        } else {
          transpose(vectors);
        }
        UNROLL for (int row = 0; row < rows; ++row) {
          const int channel = Paired ? 2 * row : row;
          if (Full || channel < channels) store(to + row * channel_step, vectors[row]);
        }
      }
    }
  }

  // sums[output][pixel] += weight[output][channel, tap] * columns[channel, tap][pixel], for each
  // group in the chunk. After a group's last chunk, its sums go to the output.
  void multiply_chunk(i64 chunk, Range item_outputs) {
    const i64 per_value = channels_per_value();
    const i64 group_depth = layout_.group_channels / per_value * job_.taps;
    const i64 depth = smaller(job_.chunk_channels, layout_.group_channels) / per_value * job_.taps;
    const i64 depth_done =
        chunk * job_.chunk_channels % layout_.group_channels / per_value * job_.taps;
    const i64 first_group = layout_.first_group_of(chunk);
    const T* weight =
        static_cast<const T*>(job_.packed_weight ? job_.packed_weight : job_.weight.data);
    for (i64 group = 0; group < layout_.chunk_groups; ++group) {
      const i64 first_output = (first_group + group) * layout_.group_outputs;
      const Range outputs{larger(first_output, item_outputs.begin),
                          smaller(first_output + layout_.group_outputs, item_outputs.end)};
      if (outputs.size() <= 0) continue;
      Product<T> product;
      product.left = weight + outputs.begin * group_depth + depth_done;
      product.left_row_step = group_depth;
      product.left_depth_step = 1;
      product.right = columns_ + group * depth * row_step_;
      product.right_step = row_step_;
      product.result = sums_;
      product.result_step = row_step_;
      product.depth = depth;
      product.adds_to_result = depth_done > 0;
      multiply_by_method(product, outputs.size());
      if (depth_done + depth == group_depth) write_output(outputs);
    }
  }

  INLINE void multiply_by_method(const Product<T>& product, i64 rows) {
    if (job_.method == kPairsOnAmx) {
      if constexpr (sizeof(T) == 4) {
        const AmxProduct amx(layout_.group_outputs, product.depth);
        amx.multiply(product, rows, tile_.padded_pixels, ahead_.queue);
      }
    } else if (in_pairs(job_)) {
      multiply<T, kHasPairs<T>>(product, rows, tile_.padded_pixels, ahead_.queue);
    } else {
      const bool has_tail = job_.tail_pixels != 0 && tile_.pixels < tile_.padded_pixels;
      const i64 in_vectors = has_tail ? tile_.pixels - job_.tail_pixels : tile_.padded_pixels;
      multiply(product, rows, in_vectors, ahead_.queue);
      for (i64 pixel = in_vectors; pixel < tile_.pixels; ++pixel) {
        multiply_column(product, rows, pixel, spare_);
      }
    }
  }

  // A depthwise layer needs no columns and no product. It sums over the taps as it samples, for
  // 1, 2, 4 or 6 blocks of a span at a time.
  void run_depthwise_chunk(i64 chunk) {
    const i64 end = (chunk + 1) * layout_.chunk_blocks;
    for (i64 block = chunk * layout_.chunk_blocks, count; block < end; block += count) {
      tile_.locate(layout_.channels_of(block).begin / layout_.offset_group_channels);
      const i64 left_in_span = layout_.span_blocks - block % layout_.span_blocks;
      count = left_in_span == 1 ? 1 : smaller(left_in_span / 2 * 2, kDepthwiseBlocks);
      layout_.with_block_lanes([&](auto lanes) {
        if (count == 1) this->template sum_taps<lanes, 1>(block);
        if (count == 2) this->template sum_taps<lanes, 2>(block);
        if (count == 4) this->template sum_taps<lanes, 4>(block);
        if (count == kDepthwiseBlocks) this->template sum_taps<lanes, kDepthwiseBlocks>(block);
      });
      write_output({layout_.channels_of(block).begin, layout_.channels_of(block + count - 1).end});
    }
  }

  template <int Lanes, int Blocks>
  NOINLINE void sum_taps(i64 first_block) const {
    const Samples<T, Rank> samples = tile_.samples;
    // A span of several blocks is never thin.
    const TableSteps steps = layout_.steps_with(Blocks > 1 ? Lanes : layout_.cell_lanes);
    const i64 taps = job_.taps;
    const i64 tile_pixels = job_.tile_pixels;
    const T* table = static_cast<const T*>(job_.table) + first_block * steps.block;
    const T* packed = static_cast<const T*>(job_.packed_weight) + first_block * taps * Lanes;
    for (i64 first_pixel = 0; first_pixel < tile_.padded_pixels; first_pixel += Lanes) {
      Vector<T, Lanes> squares[Blocks][Lanes];
      for (int pixel = 0; pixel < Lanes; ++pixel) {
        Vector<T, Lanes> sums[Blocks] = {};
        for (i64 tap = 0, at = first_pixel + pixel; tap < taps; ++tap, at += tile_pixels) {
          const CornerWeights<T, Lanes, Rank> corners(samples, at);
          const T* first_corner = table + samples.cell[at] * steps.right;
          const T* weight = packed + tap * Lanes;
          UNROLL for (int block = 0; block < Blocks; ++block) {
            sums[block] += load<Lanes>(weight) * corners.blend(first_corner, steps);
            first_corner += steps.block;
            weight += taps * Lanes;
          }
        }
        UNROLL for (int block = 0; block < Blocks; ++block)
          squares[block][pixel] = sums[block];
      }
      for (int block = 0; block < Blocks; ++block) {
        transpose(squares[block]);
        UNROLL for (int lane = 0; lane < Lanes; ++lane)
          store(sums_ + (block * Lanes + lane) * row_step_ + first_pixel, squares[block][lane]);
      }
    }
  }

  void write_output(Range outputs) const {
    tile_.write_rows(sums_, row_step_, job_.output, job_.outputs, outputs, /*start=*/0, job_.bias);
  }

  const ConvJob& job_;
  const ConvLayout<T> layout_;
  ConvTile<T, Rank, /*Backward=*/false> tile_;
  Lookahead<T, Rank> ahead_;
  const i64 row_step_;  // between the rows of columns_, and of sums_
  T* const columns_;    // [channel][tap][pixel]
  T* const sums_;       // [output][pixel]
  T* const spare_;      // for multiply_column
};
