// For each tile of pixels and chunk of channels:
//   1. the columns' gradient = grad * weight, as [pixel][block][tap][lane];
//   2. one pass over the samples scatters it, takes its dot products, and leaves the sampled
//      columns in its place;
//   3. the weight's gradient += grad * columns.
// In bfloat16 the first product may pair up outputs, and the last one pixels.
#pragma once

#include "conv_deferred.h"
#include "conv_tile.h"

template <class T>
class ConvBackward {
 public:
  ConvBackward(const ConvJob& job, Scratch& scratch)
      : job_(job),
        layout_(job),
        tile_(job, scratch),
        step_(odd_lines<T>(layout_.chunk_width)),
        grad_step_(odd_lines<T>(job.tile)),
        capacity_(DeferredList<T>::capacity(job)),
        columns_(scratch.take<T>(job.copies * job.tile * step_)),
        grad_(scratch.take<T>(layout_.chunk_outputs * grad_step_)),
        pairs_(scratch.take<T>(in_pairs(job) ? layout_.chunk_outputs * grad_step_ : 0)),
        dots_(scratch.take<T>(4 * job.copies * job.taps * job.tile)),
        rows_(scratch.take<T>(3 * job.tile)) {}
  static i64 items(const ConvJob& job) { return backward_items(job); }

  // One round. It goes on from where the item's last one ended.
  void run(i64 item) {
    list_ = &DeferredList<T>::of(job_, item);
    list_->tiles = list_->count = 0, list_->lowest = INT32_MAX, list_->highest = -1;
    if (list_->finished) return;
    const i64 channel_parts = job_.group_parts * job_.cuts;
    part_ = item / channel_parts, cut_ = item % job_.cuts;
    const i64 group_chunks = larger(layout_.offset_channels / job_.chunk, 1);
    const Range groups =
        part_of(layout_.chunks / group_chunks, item % channel_parts / job_.cuts, job_.group_parts);
    const Range cut = part_of(groups.size() * group_chunks, cut_, job_.cuts);
    chunks_ = {groups.begin * group_chunks + cut.begin, groups.begin * group_chunks + cut.end};
    owned_ = list_->owned;
    if (job_.grad_table && list_->tiles_done == 0) clear_owned_cells();
    memset(dots_, 0, 4 * job_.copies * job_.taps * job_.tile * sizeof(T));
    const PixelPart<T> part(job_, part_);
    const i64 end = smaller(list_->tiles_done + job_.tiles_at_once, part.tiles);
    for (; list_->tiles_done < end && list_->count <= kDeferredAtOnce; ++list_->tiles_done) {
      tile_.move_to(part.tile(list_->tiles_done)), ++list_->tiles;
      for (i64 chunk = chunks_.begin; chunk < chunks_.end; ++chunk) run_chunk(chunk);
    }
    list_->finished = list_->tiles_done == part.tiles;
  }

 private:
  T* grad_table() const { return static_cast<T*>(job_.grad_table); }

  void clear_owned_cells() const {
    const i64 blocks = layout_.chunk_blocks;
    for (i64 block = chunks_.begin * blocks; block < chunks_.end * blocks; ++block) {
      memset(grad_table() + block * layout_.steps.block + owned_.begin * layout_.lanes, 0,
             owned_.size() * layout_.lanes * sizeof(T));
    }
  }

  void run_chunk(i64 chunk) {
    const i64 outputs = layout_.chunk_outputs, packed = chunk * outputs * layout_.chunk_width;
    const i64 group = layout_.first_group(chunk);
    if (chunk == chunks_.begin || group != layout_.first_group(chunk - 1)) {
      const i64 first = group * layout_.group_outputs;
      tile_.gather(job_.grad, {first, first + outputs}, grad_, grad_step_);
      if (in_pairs(job_)) pair_grad();
    }
    if (job_.packed_weight) {
      through_weight(static_cast<const T*>(job_.packed_weight) + packed);
    } else {
      memset(columns_, 0, tile_.pixels * step_ * sizeof(T));
    }
    // Each copy of the taps gets the same gradient, and their samples are added.
    T* const second = columns_ + job_.tile * step_;
    const i64 copied = (job_.copies - 1) * tile_.pixels * step_;
    memcpy(second, columns_, copied * sizeof(T));
    for (i64 span = 0; span < layout_.chunk_spans; ++span) run_span(chunk, span);
    tile_.expect_after(chunk, chunks_, layout_);
    if (job_.packed_grad_weight) {
      for (i64 at = 0; at < copied; ++at) columns_[at] += second[at];
      add_weight_gradient(static_cast<T*>(job_.packed_grad_weight) + part_ * layout_.packed_size() +
                          packed);
    }
  }

  // By outputs in the first half of pairs_, and by pixels in the second, in rows half as long.
  void pair_grad() const {
    if constexpr (kHasPairs<T>) {
      const i64 outputs = layout_.chunk_outputs;
      pair_rows(pairs_, grad_, grad_step_, outputs, tile_.padded);
      Bfloat16* by_pixels = reinterpret_cast<Bfloat16*>(pairs_ + outputs / 2 * grad_step_);
      for (i64 at = 0; at < outputs * grad_step_; at += grad_step_) {
        convert<T>(by_pixels + at, grad_ + at, tile_.padded);
      }
    }
  }

  void through_weight(const T* weight) {
    const i64 outputs = layout_.chunk_outputs, width = layout_.chunk_width;
    Product<T> product{grad_, 1, grad_step_, weight, width, columns_, step_, outputs, false};
    if (!in_pairs(job_)) return multiply(product, tile_.pixels, width, tile_.ahead);
    product.left = pairs_, product.right_step *= 2, product.depth /= 2;
    multiply<T, kHasPairs<T>>(product, tile_.pixels, width, tile_.ahead);
  }

  void add_weight_gradient(T* sums) {
    const i64 outputs = layout_.chunk_outputs, width = layout_.chunk_width, pixels = tile_.pixels;
    Product<T> product{grad_, grad_step_, 1, columns_, step_, sums, width, pixels, true};
    if (!in_pairs(job_)) return multiply(product, outputs, width, tile_.ahead);
    if (pixels % 2) memset(columns_ + pixels * step_, 0, width * sizeof(T));
    pair_rows(columns_, columns_, step_, round_up(pixels, 2), width);
    product.left = pairs_ + outputs / 2 * grad_step_, product.left_row_step /= 2;
    product.depth = divide_up(pixels, 2);
    multiply<T, kHasPairs<T>>(product, outputs, width, tile_.ahead);
  }

  void run_span(i64 chunk, i64 span) {
    const i64 first_channel = chunk * job_.chunk + span * layout_.span;
    const i64 group = first_channel / layout_.offset_channels;
    const i64 start =
        (chunk * layout_.chunk_spans + span) * layout_.span_blocks * layout_.steps.block;
    T* columns = columns_ + span * layout_.span_blocks * job_.taps * layout_.block_lanes;
    const bool dots = job_.grad_offset.data || job_.grad_mask.data;
    tile_.locate(group);
    for (i64 copy = 0; copy < job_.copies; ++copy, columns += job_.tile * step_) {
      const i64 from = copy * job_.taps * job_.tile;
      with_flag(job_.grad_table, [&](auto scatter) {
        with_flag(dots, [&](auto take_dots) {
          if (layout_.lanes < kBlock<T>) {
            return this->template visit<kBlock<T>, scatter, take_dots, true, true>(start, from,
                                                                                   columns);
          }
          with_flag(layout_.span_blocks == 1, [&](auto one_block) {
            layout_.with_lanes([&](auto n) {
              this->template visit<n, scatter, take_dots, one_block, false>(start, from, columns);
            });
          });
        });
      });
      if (tile_.touches_edge) clear_edge_samples(from, columns);
    }
    const bool last = (first_channel + layout_.span) % layout_.offset_channels == 0;
    if (dots && (last || (layout_.chunk_spans == 1 && chunk + 1 == chunks_.end))) {
      write_position_gradients(group);
    }
  }

  template <int n, bool Scatter, bool TakeDots, bool OneBlock, bool Thin>
  __attribute__((noinline)) void visit(i64 start, i64 from, T* columns) const {
    using V = Vector<T, n>;
    const Samples<T> samples = tile_.samples;
    const Steps steps{Thin ? layout_.lanes : n, layout_.steps.down, layout_.steps.block};
    V lane{};
    for (int i = 0; i < n; ++i) lane[i] = i;
    const auto own = lane < T(steps.right);
    // A NaN in the next cells must not reach the dot products.
    const auto corner = [&](const T* at) { return Thin ? (own ? load<n>(at) : V{}) : load<n>(at); };
    const T* table = static_cast<const T*>(job_.table) + start;
    T* const grads = Scatter ? grad_table() + start : nullptr;
    // Where a sample's top left cell may lie for all four to be this part's.
    const uint32_t first_owned = owned_.begin,
                   owned_cells = larger(owned_.size() - cells_per_line(job_) - 1, 0);
    T* const dots = dots_;
    const i64 blocks = OneBlock ? 1 : layout_.span_blocks, block_step = job_.taps * n;
    const i64 tile = job_.tile, end = from + job_.taps * tile;
    for (i64 p = 0; p < tile_.pixels; ++p) {
      T* first = columns + p * step_;
      for (i64 at = from + p; at < end; at += tile, first += n) {
        const uint32_t first_cell = samples.cell[at];
        const bool owned = Scatter && __builtin_expect(first_cell - first_owned < owned_cells, 1);
        if (Scatter && !owned) defer(at, start, first);
        const Blend<T, n> blend(samples, at);
        Dots<T, n> sums;
        T* column = first;
        for (i64 b = 0, cell = first_cell * steps.right; b < blocks;
             ++b, column += block_step, cell += steps.block) {
          const V grad = load<n>(column), value = blend.of(table + cell, steps);
          if (TakeDots) {
            const T *top = table + cell, *bottom = top + steps.down;
            sums.add(grad, corner(top), corner(top + steps.right), corner(bottom),
                     corner(bottom + steps.right));
          }
          store(column, value);
          if (owned) blend.template scatter<Thin>(grad, grads + cell, steps);
        }
        if (TakeDots) add_lane_sums<T, n>(sums.terms, dots + 4 * at);
      }
    }
  }

  void clear_edge_samples(i64 from, T* columns) const {
    const i64 n = layout_.block_lanes;
    for (i64 tap = 0; tap < job_.taps; ++tap) {
      for (i64 p = 0; p < tile_.pixels; ++p) {
        if (tile_.samples.valued[from + tap * job_.tile + p] != 0) continue;
        for (i64 b = 0; b < layout_.span_blocks; ++b) {
          memset(columns + p * step_ + (b * job_.taps + tap) * n, 0, n * sizeof(T));
        }
      }
    }
  }

  __attribute__((noinline)) void defer(i64 at, i64 start, const T* column) const {
    const int32_t cell = tile_.samples.cell[at];
    if (uint32_t(cell) % uint32_t(cells_per_image(job_)) == 0) return;  // outside the image
    list_->lowest = smaller(list_->lowest, cell), list_->highest = larger(list_->highest, cell);
    for (i64 b = 0; b < layout_.span_blocks; ++b, ++list_->count) {
      DeferredSample<T>& sample = list_->samples(capacity_)[list_->count];
      list_->cells()[list_->count] = cell;
      sample.at = start + b * layout_.steps.block + cell * layout_.lanes;
      UNROLL for (int c = 0; c < 4; ++c)
        sample.weight[c] = tile_.samples.weight[c][at];
      convert<T>(sample.grad, column + b * job_.taps * layout_.block_lanes, layout_.lanes);
    }
  }

  void write_position_gradients(i64 group) {
    const Samples<T>& samples = tile_.samples;
    const i64 taps = job_.copies * job_.taps, channels = job_.offset_groups * taps;
    const i64 copy = cut_ * job_.images * channels * job_.out_height * job_.out_width;
    T *y = rows_, *x = y + job_.tile, *mask = x + job_.tile;
    for (i64 tap = 0; tap < taps; ++tap) {
      for (i64 p = 0, at = tap * job_.tile; p < tile_.pixels; p += kBlock<T>, at += kBlock<T>) {
        const Slopes<T> slopes(dots_ + 4 * at, load_block(samples.down + at),
                               load_block(samples.right + at));
        const Block<T> scale = load_block(samples.mask + at);
        store(y + p, slopes.y * scale), store(x + p, slopes.x * scale);
        store(mask + p, load_block(samples.valued + at) != 0 ? slopes.value : Block<T>{});
      }
      const i64 channel = group * taps + tap;
      tile_.spread(y, job_.tile, job_.grad_offset, 2 * channels, {2 * channel, 2 * channel + 2},
                   2 * copy);
      tile_.spread(mask, job_.tile, job_.grad_mask, channels, {channel, channel + 1}, copy);
    }
    memset(dots_, 0, 4 * taps * job_.tile * sizeof(T));
  }

  const ConvJob& job_;
  const ConvLayout<T> layout_;
  ConvTile<T, true> tile_;
  const i64 step_, grad_step_, capacity_;
  T *const columns_, *const grad_, *const pairs_, *const dots_, *const rows_;
  i64 part_ = 0, cut_ = 0;
  Range chunks_{}, owned_{};
  DeferredList<T>* list_ = nullptr;
};
