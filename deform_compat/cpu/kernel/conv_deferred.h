// Lets threads share one gradient table without sharing any of its cells.
//
// Each pixel part owns the cells near its pixels, and adds to those at once. It defers the few
// samples that land elsewhere. Between two rounds of the backward, each owner then takes its share
// from every list, in a fixed order. So memory does not grow with the image, and sums repeat.
#pragma once

#include "conv_layout.h"

constexpr i64 kDeferredAtOnce = 4096;  // an item ends its round once it has so many

template <class T>
struct DeferredSample {
  i64 at;  // in the table
  T weight[4], grad[kWide<T>];
};

// One for each work item, followed by its cells and its samples.
template <class T>
struct alignas(64) DeferredList {
  Range owned;  // its cells in this round
  i64 tiles_done, finished;
  i64 tiles, count, lowest, highest;  // of the last round, with the range of its cells

  // Room for one more tile, even if all of it is deferred. Pages that stay empty cost nothing.
  static i64 capacity(const ConvJob& job) {
    if (job.pixel_parts == 1 || !job.grad_table) return 0;
    const ConvLayout<T> layout(job);
    const i64 group_chunks = larger(layout.offset_channels / job.chunk, 1);
    const i64 chunks = divide_up(
        divide_up(layout.chunks / group_chunks, job.group_parts) * group_chunks, job.cuts);
    return round_up(
        kDeferredAtOnce + chunks * layout.chunk_blocks * job.copies * job.taps * job.tile, 16);
  }

  static i64 bytes(const ConvJob& job) {
    return sizeof(DeferredList) + capacity(job) * (sizeof(int32_t) + sizeof(DeferredSample<T>));
  }

  static DeferredList& of(const ConvJob& job, i64 item) {
    return *reinterpret_cast<DeferredList*>(static_cast<char*>(job.deferred) + item * bytes(job));
  }

  int32_t* cells() { return reinterpret_cast<int32_t*>(this + 1); }
  DeferredSample<T>* samples(i64 capacity) {
    return reinterpret_cast<DeferredSample<T>*>(cells() + capacity);
  }
};

INLINE i64 backward_items(const ConvJob& job) {
  return job.pixel_parts * job.group_parts * job.cuts;
}

// Before a round, gives each item the cells nearest to the pixels that it is about to do. Fixed
// borders would defer much of a part that is only a few rows high.
template <class T>
i64 share_cells(const ConvJob& job) {
  const i64 channel_parts = job.group_parts * job.cuts;
  const i64 plane = job.out_height * job.out_width, cells = cells_per_image(job);
  const auto middle_pixel = [&](i64 item) {
    const PixelPart<T> part(job, item / channel_parts);
    const i64 done = DeferredList<T>::of(job, item).tiles_done;
    const i64 end = smaller(done + job.tiles_at_once, part.tiles);
    return part.pixels.begin + part.pixels.size() * (done + end) / larger(2 * part.tiles, 1);
  };
  for (i64 item = 0; item < backward_items(job); ++item) {
    Range& owned = DeferredList<T>::of(job, item).owned;
    owned = {0, job.images * cells};
    if (item < channel_parts) continue;
    const i64 above = item - channel_parts, border = (middle_pixel(above) + middle_pixel(item)) / 2;
    owned.begin = border / plane * cells + border % plane * cells / plane;
    DeferredList<T>::of(job, above).owned.end = owned.begin;
  }
  return 0;
}

template <class T>
class AddDeferred {
 public:
  AddDeferred(const ConvJob& job, Scratch&) : job_(job) {}
  static i64 items(const ConvJob& job) { return backward_items(job); }

  void run(i64 item) const {
    constexpr int n = kBlock<T>;
    const i64 channel_parts = job_.group_parts * job_.cuts, line = cells_per_line(job_);
    const i64 capacity = DeferredList<T>::capacity(job_), lanes = ConvLayout<T>(job_).lanes;
    const Range mine = DeferredList<T>::of(job_, item).owned;
    for (i64 other = item % channel_parts; other < items(job_); other += channel_parts) {
      DeferredList<T>& list = DeferredList<T>::of(job_, other);
      if (list.lowest >= mine.end || list.highest + line + 1 < mine.begin) continue;
      const int32_t* cells = list.cells();
      for (i64 i = 0; i < list.count; ++i) {
        if (cells[i] >= mine.end || cells[i] + line + 1 < mine.begin) continue;
        const DeferredSample<T>& sample = list.samples(capacity)[i];
        UNROLL for (int corner = 0; corner < 4; ++corner) {
          const i64 step = corner / 2 * line + corner % 2;
          if (cells[i] + step < mine.begin || cells[i] + step >= mine.end) continue;
          T* to = static_cast<T*>(job_.grad_table) + sample.at + step * lanes;
          i64 c = 0;
          for (; c + n <= lanes; c += n)
            store(to + c, load_block(to + c) + sample.weight[corner] * load_block(sample.grad + c));
          for (; c < lanes; ++c) to[c] += sample.weight[corner] * sample.grad[c];
        }
      }
    }
  }

 private:
  const ConvJob& job_;
};

template <class T>
i64 deferred_bytes(const ConvJob& job) {
  return backward_items(job) * DeferredList<T>::bytes(job);
}

template <class T>
i64 start_rounds(const ConvJob& job) {
  for (i64 item = 0; item < backward_items(job); ++item) DeferredList<T>::of(job, item) = {};
  return 0;
}

// So many tiles would not fill any list, to judge by the last round. An item that ends its round
// early has to wait for the others. Zero once all have finished.
template <class T>
i64 tiles_in_next_round(const ConvJob& job) {
  i64 tiles = 2 * job.tiles_at_once;
  bool finished = true;
  for (i64 item = 0; item < backward_items(job); ++item) {
    const DeferredList<T>& list = DeferredList<T>::of(job, item);
    finished &= bool(list.finished);
    if (list.count) tiles = smaller(tiles, list.tiles * kDeferredAtOnce * 3 / 4 / list.count);
  }
  return finished ? 0 : larger(tiles, 1);
}
