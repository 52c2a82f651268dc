// The gather's forward: each slot's output is the weighted sum of its samples.
#pragma once

#include "gather.h"

template <class T>
class GatherSums : public QueryWorker<T, kSums> {
 public:
  using QueryWorker<T, kSums>::QueryWorker;

  void run(i64 item) {
    with_storage<T>(job_.value.type, [&](auto stored) {
      tile_.for_each_tile(this->begin_item(item, stored), [&] {
        for_each_piece<T>(job_, [&](auto piece, i64 first_channel) {
          this->template sum_samples<decltype(stored), decltype(piece)>(first_channel);
        });
      });
    });
  }

 private:
  using QueryWorker<T, kSums>::job_;
  using QueryWorker<T, kSums>::tile_;

  template <class S, class Piece>
  NOINLINE void sum_samples(i64 first_channel) const {
    constexpr int lanes = Piece::lanes;
    constexpr int vectors = Piece::vectors;
    // The corners go into several chains of sums, since one long one would keep the processor
    // waiting for each addition.
    constexpr int chains = vectors >= 4 ? 2 : 4;
    const i64 taps = tile_.taps();
    const i64 head_channels = job_.head_channels;
    const i64 capacity = tile_.capacity();
    const i64* distances = tile_.corner_distances();
    const T* weights = tile_.corner_weights();
    S* const output = job_.output.as(S{}) + first_channel;

    const auto sum_slot = [&](i64 at, i64 slot, uintptr_t base) {
      Vector<T, lanes> sums[chains][vectors] = {};
      for (const i64 end = at + taps; at < end; ++at) {
        UNROLL for (int corner = 0; corner < 4; ++corner) {
          const S* from = corner_at<S>(base, distances[corner * capacity + at]);
          const T weight = weights[corner * capacity + at];
          UNROLL for (int vector = 0; vector < vectors; ++vector) {
            sums[corner % chains][vector] += weight * read<lanes>(from + vector * lanes);
          }
        }
      }
      UNROLL for (int vector = 0; vector < vectors; ++vector) {
        if constexpr (chains == 4) {
          sums[0][vector] += sums[2][vector];
          sums[1][vector] += sums[3][vector];
        }
        write(output + slot * head_channels + vector * lanes, sums[0][vector] + sums[1][vector]);
      }
    };
    tile_.template for_each_slot_in_piece<S>(first_channel, lanes * vectors, sum_slot);
  }
};
