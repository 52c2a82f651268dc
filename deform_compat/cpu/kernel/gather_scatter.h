// The second stage of the gather's backward: the value's gradient. README.h draws its bands.
#pragma once

#include "gather.h"

template <class T>
class GatherScatter {
 public:
  GatherScatter(const GatherJob& job, Scratch& scratch) : job_(job), tile_(job, scratch) {}

  // Items are numbered as [image][band][head part].
  static i64 items(const GatherJob& job) { return job.images * job.bands * job.head_parts; }

  void run(i64 item) {
    const i64 image = item / (job_.bands * job_.head_parts);
    const Band band = job_.band_records[item / job_.head_parts % job_.bands];
    const Range heads = part_of(job_.heads, item % job_.head_parts, job_.head_parts);
    clear_gradient(image, band.pixels, heads);
    if (band.taps.size() == 0) return;

    tile_.aim(grad_value(), image, heads, band.taps, band.pixels);
    // Consecutive bundles that reach the band are taken together, so that the tiles are full.
    const i64 bundles = bundles_per_image(job_);
    for (i64 first = 0; first < bundles;) {
      i64 end = first;
      while (end < bundles && may_touch(image * bundles + end, band.pixels)) ++end;
      scatter_queries(queries_of(job_, {first, end}));
      first = end + 1;
    }
  }

 private:
  T* grad_value() const { return static_cast<T*>(job_.grad_value); }

  INLINE void clear_gradient(i64 image, Range pixels, Range heads) const {
    for (i64 pixel = pixels.begin; pixel < pixels.end; ++pixel) {
      const i64 first_head = (image * job_.pixels + pixel) * job_.heads + heads.begin;
      memset(grad_value() + first_head * job_.head_channels, 0,
             heads.size() * job_.head_channels * sizeof(T));
    }
  }

  INLINE bool may_touch(i64 bundle, Range pixels) const {
    if (!job_.reaches) return true;
    const Reach& reach = job_.reaches[bundle];
    return reach.lowest < pixels.end && reach.highest >= pixels.begin;
  }

  void scatter_queries(Range queries) {
    with_storage<T>(job_.grad_output.type, [&](auto stored) {
      tile_.for_each_tile(queries, [&] {
        for_each_piece<T>(job_, [&](auto piece, i64 first_channel) {
          this->template scatter_samples<decltype(stored), decltype(piece)>(first_channel);
        });
      });
    });
  }

  template <class S, class Piece>
  NOINLINE void scatter_samples(i64 first_channel) const {
    constexpr int lanes = Piece::lanes;
    constexpr int vectors = Piece::vectors;
    const i64 taps = tile_.taps();
    const i64 head_channels = job_.head_channels;
    const i64 capacity = tile_.capacity();
    const i64* all_distances = tile_.corner_distances();
    const T* weights = tile_.corner_weights();
    const S* const grad_output = job_.grad_output.as(S{}) + first_channel;

    const auto scatter_slot = [&](i64 at, i64 slot, uintptr_t base) {
      Vector<T, lanes> grad[vectors];
      UNROLL for (int vector = 0; vector < vectors; ++vector)
        grad[vector] = read<lanes>(grad_output + slot * head_channels + vector * lanes);
      for (const i64 end = at + taps; at < end; ++at) {
        i64 distances[4];
        UNROLL for (int corner = 0; corner < 4; ++corner)
          distances[corner] = all_distances[corner * capacity + at];
        const bool misses_band = (distances[0] | distances[1] | distances[2] | distances[3]) == 0;
        if (misses_band) continue;
        UNROLL for (int corner = 0; corner < 4; ++corner) {
          T* to = corner_at<T>(base, distances[corner]);
          const T weight = weights[corner * capacity + at];
          UNROLL for (int vector = 0; vector < vectors; ++vector) {
            store(to + vector * lanes, load<lanes>(to + vector * lanes) + weight * grad[vector]);
          }
        }
      }
    };
    tile_.template for_each_slot_in_piece<T>(first_channel, lanes * vectors, scatter_slot);
  }

  const GatherJob& job_;
  GatherTile<T, kScatter> tile_;
};
