// The first stage of the gather's backward: the gradients of positions and weights. It also notes
// each bundle's reach, if gather_scatter will have several bands.
#pragma once

#include "gather.h"

template <class T>
class GatherDots : public QueryWorker<T, kDots> {
 public:
  GatherDots(const GatherJob& job, Scratch& scratch)
      : QueryWorker<T, kDots>(job, scratch),
        dots_(scratch.take<T>(4 * tile_.capacity())),
        gradients_(scratch.take<T>(3 * tile_.capacity())) {}

  void run(i64 item) {
    const GatherJob& job = job_;
    with_storage<T>(job.value.type, [&](auto stored) {
      const Range queries = this->begin_item(item, stored);
      const i64 image = item / job.query_parts;
      // Where reaches are noted, no tile may go on from one bundle into the next.
      const i64 at_once = job.reaches ? kQueriesInBundle : queries.size();
      for (i64 query = queries.begin; query < queries.end; query += at_once) {
        const i64 bundle = image * bundles_per_image(job) + query / kQueriesInBundle;
        if (job.reaches) job.reaches[bundle] = kEmptyReach;
        tile_.for_each_tile({query, smaller(query + at_once, queries.end)}, [&] {
          if (job.reaches) tile_.extend_reach(job.reaches[bundle]);
          if (!job.grad_positions.data && !job.grad_weights.data) return;
          memset(dots_, 0, 4 * tile_.capacity() * sizeof(T));
          for_each_piece<T>(job, [&](auto piece, i64 first_channel) {
            this->template add_dots<decltype(stored), decltype(piece)>(first_channel);
          });
          write_gradients();
        });
      }
    });
  }

 private:
  using QueryWorker<T, kDots>::job_;
  using QueryWorker<T, kDots>::tile_;

  template <class S, class Piece>
  NOINLINE void add_dots(i64 first_channel) const {
    constexpr int lanes = Piece::lanes;
    constexpr int vectors = Piece::vectors;
    const i64 taps = tile_.taps();
    const i64 head_channels = job_.head_channels;
    const i64 capacity = tile_.capacity();
    const i64* distances = tile_.corner_distances();
    const S* const grad_output = job_.grad_output.as(S{}) + first_channel;
    T* const all_dots = dots_;

    const auto add_slot = [&](i64 at, i64 slot, uintptr_t base) {
      Vector<T, lanes> grad[vectors];
      UNROLL for (int vector = 0; vector < vectors; ++vector)
        grad[vector] = read<lanes>(grad_output + slot * head_channels + vector * lanes);
      for (const i64 end = at + taps; at < end; ++at) {
        const S* corners[4];
        UNROLL for (int corner = 0; corner < 4; ++corner)
          corners[corner] = corner_at<S>(base, distances[corner * capacity + at]);
        Dots<T, lanes, 2> dots;
        UNROLL for (int vector = 0; vector < vectors; ++vector) {
          const int channel = vector * lanes;
          dots.add(grad[vector],
                   [&](int corner) { return read<lanes>(corners[corner] + channel); });
        }
        add_lane_sums<T, lanes>(dots.terms, all_dots + 4 * at);
      }
    };
    tile_.template for_each_slot_in_piece<S>(first_channel, lanes * vectors, add_slot);
  }

  void write_gradients() const {
    constexpr int lanes = kNarrow<T>;
    const GatherJob& job = job_;
    T* grad_positions = gradients_;
    T* grad_weights = gradients_ + 2 * tile_.capacity();
    const Narrow<T> zero{};
    // How many pixels a sample moves when its position grows by one.
    const auto scale = [&](const int32_t* level_sizes) {
      return job.windowed ? zero + T(job.scale)
                          : __builtin_convertvector(load<lanes>(level_sizes), Narrow<T>);
    };
    for (i64 at = 0; at < tile_.samples(); at += lanes) {
      const Slopes<T, 2> slopes(dots_ + 4 * at,
                                {load_narrow(tile_.down() + at), load_narrow(tile_.right() + at)});
      const Narrow<T> slope_y = slopes.along[0], slope_x = slopes.along[1];
      const Narrow<T> weight = load_narrow(tile_.sample_weights() + at);
      const auto has_gradient = load_narrow(tile_.has_gradient() + at) != 0;
      const Narrow<T> y = has_gradient ? slope_y * weight * scale(tile_.heights() + at) : zero;
      const Narrow<T> x = has_gradient ? slope_x * weight * scale(tile_.widths() + at) : zero;
      store(grad_positions + 2 * at, shuffle<Zip<lanes, 0>>(x, y));
      store(grad_positions + 2 * at + lanes, shuffle<Zip<lanes, 1>>(x, y));
      store(grad_weights + at, has_gradient ? slopes.value : zero);
    }
    const i64 first_sample = tile_.first_slot() * job.taps;
    if (job.grad_positions.data) {
      job.grad_positions.write_values(2 * first_sample, grad_positions, 2 * tile_.samples());
    }
    if (job.grad_weights.data) {
      job.grad_weights.write_values(first_sample, grad_weights, tile_.samples());
    }
  }

  T* const dots_;       // [sample][4]
  T* const gradients_;  // the positions' as [sample][x, y], and then the weights'
};
