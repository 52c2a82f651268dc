// Lets the backward's items share one gradient table by giving each cell one owner in each round.
// README.h defines the words, and draws the items and a round in its section 5.
//
// _run_rounds in ../conv.py calls the functions in this order, which is also that of the file:
//
//   start_rounds
//   for each round:
//     assign_owners
//     the stage conv_backward, in conv_backward.h, which scatters samples or defers them
//     the stage add_deferred
//     tiles_in_next_round
#pragma once

#include "bilinear.h"
#include "conv_layout.h"

// Items are numbered as [pixel part][group part][cut]. So the items that have the same channels,
// and could meet in the gradient table, are items_per_pixel_part apart. In this file, "above" and
// "below" mean such an item of the previous and of the next pixel part, as README.h draws them.
INLINE i64 items_per_pixel_part(const ConvJob& job) { return job.group_parts * job.cuts; }
INLINE i64 backward_items(const ConvJob& job) {
  return job.pixel_parts * items_per_pixel_part(job);
}

struct BackwardItem {
  i64 pixel_part, group_part, cut;

  BackwardItem() = default;
  BackwardItem(const ConvJob& job, i64 item)
      : pixel_part(item / items_per_pixel_part(job)),
        group_part(item % items_per_pixel_part(job) / job.cuts),
        cut(item % job.cuts) {}
};

// A group part is made of whole units. A unit is one offset group, or one chunk if that is larger.
template <class T>
INLINE Range chunks_of(const BackwardItem& item, const ConvJob& job, const ConvLayout<T>& layout) {
  const i64 unit_chunks = layout.offset_group_chunks();
  const Range units = part_of(layout.chunks / unit_chunks, item.group_part, job.group_parts);
  const Range cut = part_of(units.size() * unit_chunks, item.cut, job.cuts);
  return {units.begin * unit_chunks + cut.begin, units.begin * unit_chunks + cut.end};
}

// The most that chunks_of gives any item.
template <class T>
INLINE i64 most_chunks_in_item(const ConvJob& job, const ConvLayout<T>& layout) {
  const i64 unit_chunks = layout.offset_group_chunks();
  const i64 most_units = divide_up(layout.chunks / unit_chunks, job.group_parts);
  return divide_up(most_units * unit_chunks, job.cuts);
}

// An item begins no further tile in a round once its list has more entries than this.
constexpr i64 kDeferredInRound = 4096;

// One entry of a list: all that an owner needs to scatter one block of a deferred sample.
template <class T>
struct DeferredSample {
  i64 first_corner;       // as an index into the gradient table
  T weight[kCorners<3>];  // of each corner, times the mask; an image uses four
  T grad[kWide<T>];
};

// What an item keeps from one round to the next, with its list of deferred samples.
// job.item_states has this for each item, one after another:
//
//   | ItemState | int32_t deferred_cells[capacity] | DeferredSample deferred_samples[capacity] |
//
// The cells lie apart from the samples so that an owner can search them quickly.
template <class T>
struct alignas(kLineBytes) ItemState {
  Range owned_cells;  // in this round
  i64 tiles_done;     // in all rounds so far
  i64 is_finished;

  // These count the latest round alone.
  i64 tiles_in_round;
  i64 list_length;
  i64 lowest_cell, highest_cell;  // of the first corners in the list

  static ItemState& of(const ConvJob& job, i64 item) {
    return *reinterpret_cast<ItemState*>(static_cast<char*>(job.item_states) + item * bytes(job));
  }

  static i64 bytes(const ConvJob& job) {
    return sizeof(ItemState) + capacity(job) * (sizeof(int32_t) + sizeof(DeferredSample<T>));
  }

  // A list that is not yet full has room for one more tile, even if all of that is deferred. So
  // defer needs no test for room. Pages that stay empty cost nothing. A multiple of 16 keeps the
  // next item's state on a cache line of its own.
  static i64 capacity(const ConvJob& job) {
    if (job.pixel_parts == 1 || !job.grad_table) return 0;
    const ConvLayout<T> layout(job);
    const i64 blocks = most_chunks_in_item(job, layout) * layout.chunk_blocks;
    return round_up(kDeferredInRound + blocks * job.taps * job.tile_pixels, 16);
  }

  int32_t* deferred_cells() { return reinterpret_cast<int32_t*>(this + 1); }
  DeferredSample<T>* deferred_samples(i64 capacity) {
    return reinterpret_cast<DeferredSample<T>*>(deferred_cells() + capacity);
  }

  void begin_round() {
    tiles_in_round = 0;
    list_length = 0;
    lowest_cell = INT32_MAX;
    highest_cell = -1;
  }

  bool is_list_full() const { return list_length > kDeferredInRound; }
};

template <class T>
i64 item_states_bytes(const ConvJob& job) {
  return backward_items(job) * ItemState<T>::bytes(job);
}

template <class T>
void start_rounds(const ConvJob& job) {
  for (i64 item = 0; item < backward_items(job); ++item) ItemState<T>::of(job, item) = {};
}

// About the middle of the output pixels that an item will do in the coming round.
template <class T>
INLINE i64 middle_pixel_of_round(const ConvJob& job, i64 item) {
  const PixelPart<T> part(job, BackwardItem(job, item).pixel_part);
  const i64 first_tile = ItemState<T>::of(job, item).tiles_done;
  const i64 end_tile = smaller(first_tile + job.round_tiles, part.tiles);
  const i64 within_part = part.pixels.size() * (first_tile + end_tile) / larger(2 * part.tiles, 1);
  return part.pixels.begin + within_part;
}

// The cell that lies as far through its image as this place does. This only estimates where
// that pixel's samples lie. A poor estimate defers more of them, but loses none.
INLINE i64 cell_near(const ConvJob& job, i64 place) {
  const i64 pixels = output_pixels(job);
  const i64 cells = cells_per_image(job);
  return place / pixels * cells + place % pixels * cells / pixels;
}

// Divides all cells among the items that have the same channels. Each boundary lies halfway between
// the pixels that two neighbouring items are about to do, so it moves on with them from round to
// round. A fixed boundary would defer much of a pixel part that is only a few rows high.
//
// The boundaries never decrease from one pixel part to the next, so each cell has exactly one
// owner. An item that has finished its tiles still owns cells, and adds to them in add_deferred.
template <class T>
void assign_owners(const ConvJob& job) {
  for (i64 item = 0; item < backward_items(job); ++item) {
    Range& owned = ItemState<T>::of(job, item).owned_cells;
    owned = {0, job.images * cells_per_image(job)};
    const i64 item_above = item - items_per_pixel_part(job);
    if (item_above < 0) continue;
    const i64 halfway =
        (middle_pixel_of_round<T>(job, item_above) + middle_pixel_of_round<T>(job, item)) / 2;
    owned.begin = cell_near(job, halfway);
    ItemState<T>::of(job, item_above).owned_cells.end = owned.begin;
  }
}

// Each item reads the lists of all items with its channels, its own too, and scatters to the
// corners that it owns. A sample across a boundary is thus finished by several owners. `sender` is
// the item that deferred the sample. The lists are only read here; begin_round empties them.
template <class T, int Rank>
class AddDeferred {
 public:
  AddDeferred(const ConvJob& job, Scratch&) : job_(job) {}
  static i64 items(const ConvJob& job) { return backward_items(job); }

  void run(i64 item) const {
    const i64 item_step = items_per_pixel_part(job_);
    i64 cells_to[kCorners<Rank>];
    for (int corner = 0; corner < kCorners<Rank>; ++corner)
      cells_to[corner] = cells_to_corner(job_, corner);
    const i64 capacity = ItemState<T>::capacity(job_);
    const i64 cell_lanes = ConvLayout<T>(job_).cell_lanes;
    const Range owned = ItemState<T>::of(job_, item).owned_cells;
    // Whether samples with first corners from `lowest` to `highest` have no corner owned here.
    const auto all_miss = [&](i64 lowest, i64 highest) {
      return lowest >= owned.end || highest + cells_to[kCorners<Rank> - 1] < owned.begin;
    };
    for (i64 sender = item % item_step; sender < items(job_); sender += item_step) {
      ItemState<T>& state = ItemState<T>::of(job_, sender);
      if (all_miss(state.lowest_cell, state.highest_cell)) continue;
      const int32_t* cells = state.deferred_cells();
      for (i64 at = 0; at < state.list_length; ++at) {
        if (all_miss(cells[at], cells[at])) continue;
        const DeferredSample<T>& sample = state.deferred_samples(capacity)[at];
        UNROLL for (int corner = 0; corner < kCorners<Rank>; ++corner) {
          const i64 cells_on = cells_to[corner];
          if (cells[at] + cells_on < owned.begin || cells[at] + cells_on >= owned.end) continue;
          T* to = static_cast<T*>(job_.grad_table) + sample.first_corner + cells_on * cell_lanes;
          add_to_cell(to, cell_lanes, sample, corner);
        }
      }
    }
  }

 private:
  static INLINE void add_to_cell(T* cell, i64 lanes, const DeferredSample<T>& sample, int corner) {
    i64 lane = 0;
    for (; lane + kNarrow<T> <= lanes; lane += kNarrow<T>) {
      store(cell + lane,
            load_narrow(cell + lane) + sample.weight[corner] * load_narrow(sample.grad + lane));
    }
    for (; lane < lanes; ++lane) cell[lane] += sample.weight[corner] * sample.grad[lane];
  }

  const ConvJob& job_;
};

// Zero means that all items have finished. An item whose list fills up must stop early and wait
// for the others. To make that rare, the next round is at most twice as long as the last. It is
// also so short that, at the last round's rate, no list gets more than three quarters full. But it
// has at least one tile.
template <class T>
i64 tiles_in_next_round(const ConvJob& job) {
  i64 tiles = 2 * job.round_tiles;
  bool all_finished = true;
  for (i64 item = 0; item < backward_items(job); ++item) {
    const ItemState<T>& state = ItemState<T>::of(job, item);
    if (!state.is_finished) all_finished = false;
    if (state.list_length > 0) {
      tiles = smaller(tiles, state.tiles_in_round * kDeferredInRound * 3 / 4 / state.list_length);
    }
  }
  return all_finished ? 0 : larger(tiles, 1);
}
