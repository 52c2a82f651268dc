// For each tile of pixels and chunk of channels:
//   1. the columns' gradient = grad * weight, as [pixel][block][tap][lane];
//   2. one pass over the samples scatters it, takes its dot products, and leaves the sampled
//      columns in its place;
//   3. the weight's gradient += grad * columns.
#pragma once

#include "conv_tile.h"

template <class T>
class ConvBackward {
 public:
  ConvBackward(const ConvJob& job, Scratch& scratch)
      : job_(job),
        layout_(job),
        tile_(job, scratch),
        step_(odd_lines(layout_.chunk_width)),
        grad_step_(odd_lines(job.tile)),
        columns_(scratch.take<T>(job.tile * step_)),
        grad_(scratch.take<T>(layout_.chunk_outputs * grad_step_)),
        dots_(scratch.take<T>(4 * job.taps * job.tile)),
        rows_(scratch.take<T>(3 * job.tile)) {}
  static i64 items(const ConvJob& job) { return job.pixel_parts * job.group_parts * job.cuts; }

  void run(i64 item) {
    const i64 channel_parts = job_.group_parts * job_.cuts;
    part_ = item / channel_parts, cut_ = item % job_.cuts;
    const i64 group_chunks = larger(layout_.offset_channels / job_.chunk, 1);
    const Range groups =
        part_of(layout_.chunks / group_chunks, item % channel_parts / job_.cuts, job_.group_parts);
    const Range cut = part_of(groups.size() * group_chunks, cut_, job_.cuts);
    chunks_ = {groups.begin * group_chunks + cut.begin, groups.begin * group_chunks + cut.end};
    if (job_.grad_table) {
      const i64 chunk_size = layout_.chunk_spans * layout_.span_blocks * layout_.steps.block;
      memset(grad_table() + chunks_.begin * chunk_size, 0, chunks_.size() * chunk_size * sizeof(T));
    }
    memset(dots_, 0, 4 * job_.taps * job_.tile * sizeof(T));
    tile_.for_each_in(part_, [&] {
      for (i64 chunk = chunks_.begin; chunk < chunks_.end; ++chunk) run_chunk(chunk);
    });
  }

 private:
  // Rows an even number of cache lines apart would crowd into a few of the cache's sets.
  static i64 odd_lines(i64 length) { return round_up(length, 64 / sizeof(T)) | 64 / sizeof(T); }

  T* grad_table() const {
    return static_cast<T*>(job_.grad_table) + part_ * layout_.blocks * layout_.steps.block;
  }

  void run_chunk(i64 chunk) {
    const i64 outputs = layout_.chunk_outputs, width = layout_.chunk_width;
    const i64 group = layout_.first_group(chunk), packed = chunk * outputs * width;
    if (chunk == chunks_.begin || group != layout_.first_group(chunk - 1)) {
      for (i64 o = 0; o < outputs; ++o) {
        tile_.read(job_.grad, job_.outputs, group * layout_.group_outputs + o,
                   grad_ + o * grad_step_);
      }
    }
    if (job_.packed_weight) {
      const T* weight = static_cast<const T*>(job_.packed_weight) + packed;
      multiply<T>({grad_, 1, grad_step_, weight, width, columns_, step_, outputs, false},
                  tile_.pixels, width);
    } else {
      memset(columns_, 0, tile_.pixels * step_ * sizeof(T));
    }
    for (i64 span = 0; span < layout_.chunk_spans; ++span) run_span(chunk, span);
    if (job_.packed_grad_weight) {
      T* sums = static_cast<T*>(job_.packed_grad_weight) + part_ * layout_.packed_size() + packed;
      multiply<T>({grad_, grad_step_, 1, columns_, step_, sums, width, tile_.pixels, true}, outputs,
                  width);
    }
  }

  void run_span(i64 chunk, i64 span) {
    const i64 first_channel = chunk * job_.chunk + span * layout_.span;
    const i64 group = first_channel / layout_.offset_channels;
    const i64 start =
        (chunk * layout_.chunk_spans + span) * layout_.span_blocks * layout_.steps.block;
    T* columns = columns_ + span * layout_.span_blocks * job_.taps * kBlock<T>;
    const bool dots = job_.grad_offset || job_.grad_mask;
    tile_.locate(group);
    if (job_.grad_table) {
      dots ? visit_samples<true, true>(start, columns) : visit_samples<true, false>(start, columns);
    } else {
      dots ? visit_samples<false, true>(start, columns)
           : visit_samples<false, false>(start, columns);
    }
    const bool last = (first_channel + layout_.span) % layout_.offset_channels == 0;
    if (dots && (last || (layout_.chunk_spans == 1 && chunk + 1 == chunks_.end))) {
      write_position_gradients(group);
    }
  }

  template <bool Scatter, bool TakeDots>
  __attribute__((noinline)) void visit_samples(i64 start, T* columns) const {
    const Samples<T> samples = tile_.samples;
    const Steps steps{kBlock<T>, layout_.steps.down, layout_.steps.block};
    const T* table = static_cast<const T*>(job_.table) + start;
    T* const grads = Scatter ? grad_table() + start : nullptr;
    T* const dots = dots_;
    const i64 blocks = layout_.span_blocks, block_step = job_.taps * kBlock<T>;
    const i64 pixels = tile_.pixels, taps = job_.taps, tile = job_.tile, step = step_;
    for (i64 p = 0; p < pixels; ++p) {
      for (i64 tap = 0, at = p; tap < taps; ++tap, at += tile) {
        const Blend<T> blend(samples, at);
        const bool valued = samples.valued[at] != 0;
        Dots<T> sums;
        T* column = columns + p * step + tap * kBlock<T>;
        i64 cell = i64{samples.cell[at]} * kBlock<T>;
        for (i64 b = 0; b < blocks; ++b, column += block_step, cell += steps.block) {
          const Block<T> grad = load_block(column), value = blend.of(table + cell, steps);
          if (TakeDots) sums.add(grad, table + cell, steps);
          store(column, value);
          if (__builtin_expect(!valued, 0)) store(column, Block<T>{});
          if (Scatter) blend.scatter(grad, grads + cell, steps);
        }
        if (TakeDots) sums.add_to(dots + 4 * at);
      }
    }
  }

  void write_position_gradients(i64 group) {
    const i64 channels = job_.offset_groups * job_.taps;
    const i64 copy = cut_ * job_.images * channels * job_.out_height * job_.out_width;
    T *y = rows_, *x = y + job_.tile, *mask = x + job_.tile;
    for (i64 tap = 0; tap < job_.taps; ++tap) {
      for (i64 p = 0; p < tile_.pixels; p += kBlock<T>) {
        const PositionGradients<T> gradients(tile_.samples, tap * job_.tile + p, dots_);
        store(y + p, gradients.y), store(x + p, gradients.x), store(mask + p, gradients.mask);
      }
      const i64 channel = group * job_.taps + tap;
      if (job_.grad_offset) {
        tile_.write(y, static_cast<T*>(job_.grad_offset) + 2 * copy, 2 * channels, 2 * channel);
        tile_.write(x, static_cast<T*>(job_.grad_offset) + 2 * copy, 2 * channels, 2 * channel + 1);
      }
      if (job_.grad_mask)
        tile_.write(mask, static_cast<T*>(job_.grad_mask) + copy, channels, channel);
    }
    memset(dots_, 0, 4 * job_.taps * job_.tile * sizeof(T));
  }

  const ConvJob job_;
  const ConvLayout<T> layout_;
  ConvTile<T, true> tile_;
  const i64 step_, grad_step_;
  T *const columns_, *const grad_, *const dots_, *const rows_;
  i64 part_ = 0, cut_ = 0;
  Range chunks_{};
};
