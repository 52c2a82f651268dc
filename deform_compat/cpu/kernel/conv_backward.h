// The convolution's backward: what one item does in one round. README.h defines the words, and
// draws how items share the work in its section 5. ../conv.py runs the stages around this one.
//
// The forward is output = weight * columns, where the columns are samples of the table. It saved
// no columns, so the backward samples them again. Each tile and chunk takes three phases:
//
//   1. The columns' gradient = grad_output * weight.
//   2. One visit to each sample reads its gradient from the columns, and
//        scatters it to the gradient table, or defers it    (for grad_input),
//        takes its dots with the table                      (for grad_offset and grad_mask),
//        leaves the sample's value in its place             (for phase 3).
//   3. The packed weight's gradient += grad_output * columns.
//
// So one buffer holds first the columns' gradient, and then the columns.
#pragma once

#include "conv_deferred.h"
#include "conv_lookahead.h"
#include "conv_tile.h"

template <class T, int Rank>
class ConvBackward {
 public:
  ConvBackward(const ConvJob& job, Scratch& scratch)
      : job_(job),
        layout_(job),
        tile_(job, scratch),
        ahead_(job, layout_),
        columns_step_(odd_lines<T>(layout_.chunk_width)),
        grad_step_(odd_lines<T>(job.tile_pixels)),
        list_capacity_(ItemState<T>::capacity(job)),
        columns_(scratch.take<T>(job.tile_pixels * columns_step_)),
        grad_output_(scratch.take<T>(layout_.chunk_outputs * grad_step_)),
        paired_grad_(scratch.take<T>(in_pairs(job) ? layout_.chunk_outputs * grad_step_ : 0)),
        dots_(scratch.take<T>(dots_size())),
        tap_gradients_(scratch.take<T>((Rank + 1) * job.tile_pixels)) {}

  static i64 items(const ConvJob& job) { return backward_items(job); }

  // Does the item's next tiles, from where its last round ended.
  void run(i64 item) {
    state_ = &ItemState<T>::of(job_, item);
    // A finished item must empty its list too, or add_deferred would scatter it again.
    state_->begin_round();
    if (state_->is_finished) return;
    item_ = BackwardItem(job_, item);
    chunks_ = chunks_of(item_, job_, layout_);
    owned_cells_ = state_->owned_cells;

    // Each cell has an owner, so together the items clear the whole gradient table. This happens
    // only in the first round, since in that round every item does a tile or finishes.
    if (wants_grad_input() && state_->tiles_done == 0) clear_owned_cells();
    clear_dots();

    const PixelPart<T> part(job_, item_.pixel_part);
    const i64 end_tile = smaller(state_->tiles_done + job_.round_tiles, part.tiles);
    while (state_->tiles_done < end_tile && !state_->is_list_full()) {
      tile_.move_to(part.places_of_tile(state_->tiles_done));
      for (i64 chunk = chunks_.begin; chunk < chunks_.end; ++chunk) run_chunk(chunk);
      ++state_->tiles_done;
      ++state_->tiles_in_round;
    }
    state_->is_finished = state_->tiles_done == part.tiles;
  }

 private:
  static constexpr int kTerms = kCorners<Rank>;  // in a sample's dots

  bool wants_grad_input() const { return job_.grad_table != nullptr; }
  bool wants_grad_weight() const { return job_.packed_grad_weight != nullptr; }
  bool wants_dots() const { return job_.grad_offset.data || job_.grad_mask.data; }

  T* grad_table() const { return static_cast<T*>(job_.grad_table); }
  i64 dots_size() const { return kTerms * job_.taps * job_.tile_pixels; }
  void clear_dots() const { memset(dots_, 0, dots_size() * sizeof(T)); }

  void clear_owned_cells() const {
    const i64 blocks = layout_.chunk_blocks;
    for (i64 block = chunks_.begin * blocks; block < chunks_.end * blocks; ++block) {
      T* first =
          grad_table() + block * layout_.steps.block + owned_cells_.begin * layout_.cell_lanes;
      memset(first, 0, owned_cells_.size() * layout_.cell_lanes * sizeof(T));
    }
  }

  // These are the three phases at the top of the file.
  void run_chunk(i64 chunk) {
    read_grad_output(chunk);
    compute_columns_gradient(chunk);
    for (i64 span = 0; span < layout_.chunk_spans; ++span) run_span(chunk, span);
    ahead_.expect_chunk_after(chunk, chunks_, tile_.places);  // The next products prefetch for it.
    if (wants_grad_weight()) add_weight_gradient(chunk);
  }

  // The chunks of one group have the same outputs, which only the first of them has to read.
  INLINE void read_grad_output(i64 chunk) {
    const i64 group = layout_.first_group_of(chunk);
    if (chunk != chunks_.begin && group == layout_.first_group_of(chunk - 1)) return;
    const i64 first_output = group * layout_.group_outputs;
    const Range outputs{first_output, first_output + layout_.chunk_outputs};
    tile_.read_rows(job_.grad_output, outputs, grad_output_, grad_step_);
    if (in_pairs(job_)) pair_grad_output();
  }

  // A product pairs along the axis that it sums over: outputs in phase 1, and pixels in phase 3.
  T* grad_paired_by_outputs() const { return paired_grad_; }
  T* grad_paired_by_pixels() const { return paired_grad_ + layout_.chunk_outputs / 2 * grad_step_; }

  void pair_grad_output() const {
    if constexpr (kHasPairs<T>) {
      const i64 outputs = layout_.chunk_outputs;
      pair_rows(grad_paired_by_outputs(), grad_output_, grad_step_, outputs, tile_.padded_pixels);
      // Neighbouring pixels become pairs just by being written in bfloat16.
      Bfloat16* by_pixels = reinterpret_cast<Bfloat16*>(grad_paired_by_pixels());
      for (i64 at = 0; at < outputs * grad_step_; at += grad_step_) {
        convert<T>(by_pixels + at, grad_output_ + at, tile_.padded_pixels);
      }
    }
  }

  // Where a chunk begins in the packed weight, and in its gradient.
  i64 packed_start_of(i64 chunk) const {
    return chunk * layout_.chunk_outputs * layout_.chunk_width;
  }

  // Phase 1: columns[pixel][...] = the sum over outputs of grad_output[output][pixel] *
  // packed_weight[output][...], where ... is [block][tap][lane].
  INLINE void compute_columns_gradient(i64 chunk) {
    if (job_.packed_weight) {
      multiply_by_weight(static_cast<const T*>(job_.packed_weight) + packed_start_of(chunk));
    } else {
      // Only grad_weight is wanted, which does not need this.
      memset(columns_, 0, tile_.pixels * columns_step_ * sizeof(T));
    }
  }

  void multiply_by_weight(const T* packed_weight) {
    const i64 width = layout_.chunk_width;
    Product<T> product;
    product.left = grad_output_;
    product.left_row_step = 1;
    product.left_depth_step = grad_step_;
    product.right = packed_weight;
    product.right_step = width;
    product.result = columns_;
    product.result_step = columns_step_;
    product.depth = layout_.chunk_outputs;
    product.adds_to_result = false;
    if (!in_pairs(job_)) return multiply(product, tile_.pixels, width, ahead_.queue);

    product.left = grad_paired_by_outputs();
    product.right_step *= 2;  // The pairs lie in every other row of the packed weight.
    product.depth /= 2;
    multiply<T, kHasPairs<T>>(product, tile_.pixels, width, ahead_.queue);
  }

  // Phase 2, for one span of the chunk.
  void run_span(i64 chunk, i64 span) {
    const i64 first_channel = chunk * job_.chunk_channels + span * layout_.span_channels;
    const i64 offset_group = first_channel / layout_.offset_group_channels;
    const i64 first_block = (chunk * layout_.chunk_spans + span) * layout_.span_blocks;
    const i64 table_start = first_block * layout_.steps.block;
    const i64 start_in_row = span * layout_.span_blocks * job_.taps * layout_.block_lanes;

    tile_.locate(offset_group);
    pick_visit(table_start, columns_ + start_in_row);
    if (tile_.has_edge_samples) clear_edge_samples(columns_ + start_in_row);

    // The dots add up over an offset group's channels, or over those of them that this cut has.
    // A cut can end inside an offset group only where each chunk is a single span.
    const bool ends_offset_group =
        (first_channel + layout_.span_channels) % layout_.offset_group_channels == 0;
    const bool ends_cut = layout_.chunk_spans == 1 && chunk + 1 == chunks_.end;
    if (wants_dots() && (ends_offset_group || ends_cut)) {
      write_offset_and_mask_gradients(offset_group);
      clear_dots();
    }
  }

  // Calls the visit_samples that was compiled for this job, so that its loop has no needless tests.
  INLINE void pick_visit(i64 table_start, T* columns) const {
    with_flag(wants_grad_input(), [&](auto scatters) {
      with_flag(wants_dots(), [&](auto takes_dots) {
        this->template pick_visit_by_layout<scatters, takes_dots>(table_start, columns);
      });
    });
  }

  template <bool Scatters, bool TakesDots>
  INLINE void pick_visit_by_layout(i64 table_start, T* columns) const {
    if (layout_.is_thin()) {
      return visit_samples<kNarrow<T>, Scatters, TakesDots, /*OneBlock=*/true, /*Thin=*/true>(
          table_start, columns);
    }
    with_flag(layout_.span_blocks == 1, [&](auto one_block) {
      layout_.with_block_lanes([&](auto lanes) {
        this->template visit_samples<lanes, Scatters, TakesDots, one_block, /*Thin=*/false>(
            table_start, columns);
      });
    });
  }

  // The hot loop, over the tile's samples for one span. The span begins `table_start` values into
  // the table and the gradient table, and at `columns` in the first pixel's row. Members are copied
  // to locals, which need not be loaded again after each store.
  template <int Lanes, bool Scatters, bool TakesDots, bool OneBlock, bool Thin>
  NOINLINE void visit_samples(i64 table_start, T* columns) const {
    using V = Vector<T, Lanes>;
    const Samples<T, Rank> samples = tile_.samples;
    const TableSteps steps = layout_.steps_with(Thin ? layout_.cell_lanes : Lanes);

    // A load from a thin table brings the next cells too, whose NaN must not get into the dots.
    // The blend may keep those lanes, since unpack_weight ignores what phase 3 makes of them.
    V lane_numbers{};
    for (int lane = 0; lane < Lanes; ++lane) lane_numbers[lane] = lane;
    const auto is_in_cell = lane_numbers < T(steps.right);
    const auto load_cell = [&](const T* cell) {
      if constexpr (Thin) return is_in_cell ? load<Lanes>(cell) : V{};
      return load<Lanes>(cell);
    };

    const T* table = static_cast<const T*>(job_.table) + table_start;
    T* const table_grads = Scatters ? grad_table() + table_start : nullptr;
    // The item owns all of a sample's corners exactly if the first one is among the first
    // `safe_cells` cells that it owns.
    const uint32_t first_owned = owned_cells_.begin;
    const uint32_t safe_cells = larger(owned_cells_.size() - cells_to_last_corner(job_), 0);
    T* const all_dots = dots_;
    const i64 blocks = OneBlock ? 1 : layout_.span_blocks;
    const i64 block_step = job_.taps * Lanes;  // in a row of the columns
    const i64 tile_pixels = job_.tile_pixels;
    const i64 end_sample = job_.taps * tile_pixels;

    for (i64 pixel = 0; pixel < tile_.pixels; ++pixel) {
      T* tap_column = columns + pixel * columns_step_;
      // This loop goes through the pixel's taps.
      for (i64 at = pixel; at < end_sample; at += tile_pixels, tap_column += Lanes) {
        // Below first_owned, the difference wraps to a large number. So one test covers both ends.
        const uint32_t cell = samples.cell[at];
        const bool is_owned = Scatters && __builtin_expect(cell - first_owned < safe_cells, 1);
        // This must come before the loop below, which overwrites the gradient with the value.
        if (Scatters && !is_owned) defer(at, table_start, tap_column);

        const CornerWeights<T, Lanes, Rank> weights(samples, at);
        Dots<T, Lanes, Rank> dots;
        T* column = tap_column;
        for (i64 block = 0, first_corner = cell * steps.right; block < blocks;
             ++block, column += block_step, first_corner += steps.block) {
          const V grad = load<Lanes>(column);
          const V value = weights.blend(table + first_corner, steps);
          if (TakesDots) {
            dots.add(grad, [&](int corner) {
              return load_cell(table + first_corner + steps.to_corner(corner));
            });
          }
          store(column, value);
          if (is_owned) weights.template scatter<Thin>(grad, table_grads + first_corner, steps);
        }
        if (TakesDots) add_lane_sums<T, Lanes>(dots.terms, all_dots + kTerms * at);
      }
    }
  }

  // Puts each block of a sample on the item's list, for the stage add_deferred to scatter.
  // Only a sample outside its image lies at the image's first cell, and it is left out.
  NOINLINE void defer(i64 at, i64 table_start, const T* tap_column) const {
    const int32_t cell = tile_.samples.cell[at];
    const bool is_outside_image = uint32_t(cell) % uint32_t(cells_per_image(job_)) == 0;
    if (is_outside_image) return;  // All its corners are in the border, whose gradient is dropped.
    state_->lowest_cell = smaller(state_->lowest_cell, cell);
    state_->highest_cell = larger(state_->highest_cell, cell);
    for (i64 block = 0; block < layout_.span_blocks; ++block) {
      DeferredSample<T>& sample = state_->deferred_samples(list_capacity_)[state_->list_length];
      state_->deferred_cells()[state_->list_length] = cell;
      sample.first_corner = table_start + block * layout_.steps.block + cell * layout_.cell_lanes;
      UNROLL for (int corner = 0; corner < kCorners<Rank>; ++corner)
        sample.weight[corner] = tile_.samples.weight[corner][at];
      const T* grad = tap_column + block * job_.taps * layout_.block_lanes;
      convert<T>(sample.grad, grad, layout_.cell_lanes);
      ++state_->list_length;
    }
  }

  // A sample at exactly -1 read the image only for its slope. Its value must be zero as in the
  // forward, even where the image holds a NaN or an infinity.
  void clear_edge_samples(T* columns) const {
    const i64 lanes = layout_.block_lanes;
    for (i64 tap = 0; tap < job_.taps; ++tap) {
      for (i64 pixel = 0; pixel < tile_.pixels; ++pixel) {
        if (tile_.samples.has_value[tap * job_.tile_pixels + pixel] != 0) continue;
        for (i64 block = 0; block < layout_.span_blocks; ++block) {
          T* column = columns + pixel * columns_step_ + (block * job_.taps + tap) * lanes;
          memset(column, 0, lanes * sizeof(T));
        }
      }
    }
  }

  // Turns the finished dots into the tile's share of this cut's grad_offset and grad_mask.
  void write_offset_and_mask_gradients(i64 offset_group) {
    const Samples<T, Rank>& samples = tile_.samples;
    const i64 taps = job_.taps;
    const i64 tile_pixels = job_.tile_pixels;
    // For each channel of the mask, the offset has one for each axis.
    const i64 mask_channels = job_.offset_groups * taps;
    const i64 cut_start = item_.cut * job_.images * mask_channels * output_pixels(job_);
    T* grad_offset = tap_gradients_;
    T* grad_mask = grad_offset + Rank * tile_pixels;
    for (i64 tap = 0; tap < taps; ++tap) {
      for (i64 pixel = 0, at = tap * tile_pixels; pixel < tile_.pixels;
           pixel += kNarrow<T>, at += kNarrow<T>) {
        Narrow<T> fractions[Rank];
        UNROLL for (int axis = 0; axis < Rank; ++axis)
          fractions[axis] = load_narrow(samples.fraction[axis] + at);
        const Slopes<T, Rank> slopes(dots_ + kTerms * at, fractions);
        const Narrow<T> mask = load_narrow(samples.mask + at);
        UNROLL for (int axis = 0; axis < Rank; ++axis)
          store(grad_offset + axis * tile_pixels + pixel, slopes.along[axis] * mask);
        const auto has_value = load_narrow(samples.has_value + at) != 0;
        store(grad_mask + pixel, has_value ? slopes.value : Narrow<T>{});
      }
      const i64 channel = offset_group * taps + tap;
      tile_.write_rows(grad_offset, tile_pixels, job_.grad_offset, Rank * mask_channels,
                       {Rank * channel, Rank * (channel + 1)}, Rank * cut_start);
      tile_.write_rows(grad_mask, tile_pixels, job_.grad_mask, mask_channels,
                       {channel, channel + 1}, cut_start);
    }
  }

  // Phase 3: the pixel part's packed_grad_weight[output][...] += the sum over pixels of
  // grad_output[output][pixel] * columns[pixel][...].
  INLINE void add_weight_gradient(i64 chunk) {
    const i64 outputs = layout_.chunk_outputs;
    const i64 width = layout_.chunk_width;
    const i64 pixels = tile_.pixels;
    Product<T> product;
    product.left = grad_output_;
    product.left_row_step = grad_step_;
    product.left_depth_step = 1;
    product.right = columns_;
    product.right_step = columns_step_;
    product.result = static_cast<T*>(job_.packed_grad_weight) +
                     item_.pixel_part * layout_.packed_weight_size() + packed_start_of(chunk);
    product.result_step = width;
    product.depth = pixels;
    product.adds_to_result = true;
    if (!in_pairs(job_)) return multiply(product, outputs, width, ahead_.queue);

    // An odd last pixel is paired with zeros.
    if (pixels % 2 != 0) memset(columns_ + pixels * columns_step_, 0, width * sizeof(T));
    pair_rows(columns_, columns_, columns_step_, round_up(pixels, 2), width);
    product.left = grad_paired_by_pixels();
    product.left_row_step /= 2;
    product.depth = divide_up(pixels, 2);
    multiply<T, kHasPairs<T>>(product, outputs, width, ahead_.queue);
  }

  const ConvJob& job_;
  const ConvLayout<T> layout_;
  ConvTile<T, Rank, /*Backward=*/true> tile_;
  Lookahead<T, Rank> ahead_;
  const i64 columns_step_;  // between two pixels of columns_
  const i64 grad_step_;     // between two outputs of grad_output_
  const i64 list_capacity_;

  // The buffers for the current tile and chunk.
  T* const columns_;        // [pixel][block][tap][lane]
  T* const grad_output_;    // [output][pixel]
  T* const paired_grad_;    // grad_output_ in bfloat16, paired in two ways
  T* const dots_;           // [tap][pixel][term]
  T* const tap_gradients_;  // [each axis of the offset, and then the mask][pixel]

  // The current item.
  BackwardItem item_{};
  Range chunks_{};
  Range owned_cells_{};
  ItemState<T>* state_ = nullptr;
};
