// The aggregation and attention: weighted sums of bilinear samples, and their gradients.
//
// The backward has two passes. One over the queries takes dot products, for the positions and
// weights. One over parts of the value adds up its gradient, each pixel's in the order of the
// queries. So no thread needs a copy of anything, and no result depends on how many there are.
#pragma once

#include "gather_tile.h"

// `Count` vectors of `N` channels.
template <int N, int Count>
struct Channels {
  static constexpr int n = N, count = Count;
};

// Calls body(Channels, first) for pieces that cover first..depth, the widest first.
template <int N, int Count, class Body>
INLINE void for_each_piece(i64 first, i64 depth, Body body) {
  for (; first + N * Count <= depth; first += N * Count) body(Channels<N, Count>{}, first);
  if constexpr (Count > 1) {
    for_each_piece<N, Count / 2>(first, depth, body);
  } else if constexpr (N > 1) {
    for_each_piece<(N > 4 ? N / 2 : 1), 1>(first, depth, body);
  }
}

template <class S>
INLINE S* at_distance(uintptr_t base, i64 bytes) {
  return reinterpret_cast<S*>(base + bytes);
}

// Work items are parts of one image's queries, in whole blocks.
template <class T, GatherPass Pass>
class QueryWorker {
 public:
  QueryWorker(const GatherJob& job, Scratch& scratch) : job_(job), tile_(job, scratch) {}
  static i64 items(const GatherJob& job) { return job.images * job.query_parts; }

 protected:
  template <class S>
  Range start(i64 item, S s) {
    tile_.aim(job_.value.as(s), item / job_.query_parts, {0, job_.heads}, {0, job_.taps}, {});
    const i64 blocks = divide_up(job_.queries, kQueriesInBlock);
    const Range mine = part_of(blocks, item % job_.query_parts, job_.query_parts);
    return {mine.begin * kQueriesInBlock, smaller(mine.end * kQueriesInBlock, job_.queries)};
  }

  const GatherJob& job_;
  GatherTile<T, Pass> tile_;
};

template <class T>
class GatherSums : public QueryWorker<T, kSums> {
 public:
  using QueryWorker<T, kSums>::QueryWorker;

  void run(i64 item) {
    with_storage<T>(this->job_.value.type, [&](auto s) {
      this->tile_.for_each_in(this->start(item, s), [&] {
        for_each_piece<kWide<T>, 4>(0, this->job_.depth, [&](auto piece, i64 first) {
          this->template add_up<decltype(s), decltype(piece)>(first);
        });
      });
    });
  }

 private:
  template <class S, class Piece>
  __attribute__((noinline)) void add_up(i64 first) const {
    constexpr int n = Piece::n, count = Piece::count;
    constexpr int chains = count >= 4 ? 2 : 4;  // one long sum would leave the processor waiting
    const auto& tile = this->tile_;
    const i64 taps = tile.taps(), depth = this->job_.depth, room = tile.room();
    const i64* corners = tile.corners(0);
    const T* factors = tile.factors(0);
    S* const output = this->job_.output.as(S{}) + first;
    tile.template for_channels<S>(first, n * count, [&](i64 at, i64 slot, uintptr_t base) {
      Vector<T, n> sums[chains][count] = {};
      for (const i64 end = at + taps; at < end; ++at) {
        UNROLL for (int c = 0; c < 4; ++c) {
          const S* from = at_distance<S>(base, corners[c * room + at]);
          const T factor = factors[c * room + at];
          UNROLL for (int v = 0; v < count; ++v) {
            sums[c % chains][v] += factor * read<n>(from + v * n);
          }
        }
      }
      UNROLL for (int v = 0; v < count; ++v) {
        if constexpr (chains == 4) sums[0][v] += sums[2][v], sums[1][v] += sums[3][v];
        write(output + slot * depth + v * n, sums[0][v] + sums[1][v]);
      }
    });
  }
};

// The gradients of positions and weights, and each block's reach.
template <class T>
class GatherDots : public QueryWorker<T, kDots> {
 public:
  GatherDots(const GatherJob& job, Scratch& scratch)
      : QueryWorker<T, kDots>(job, scratch),
        dots_(scratch.take<T>(4 * this->tile_.room())),
        results_(scratch.take<T>(3 * this->tile_.room())) {}

  void run(i64 item) {
    const GatherJob& job = this->job_;
    auto& tile = this->tile_;
    with_storage<T>(job.value.type, [&](auto s) {
      const Range mine = this->start(item, s);
      const i64 step = job.reach ? kQueriesInBlock : mine.size();
      for (i64 query = mine.begin; query < mine.end; query += step) {
        const i64 block = item / job.query_parts * divide_up(job.queries, kQueriesInBlock) +
                          query / kQueriesInBlock;
        if (job.reach) job.reach[2 * block] = INT32_MAX, job.reach[2 * block + 1] = -1;
        tile.for_each_in({query, smaller(query + step, mine.end)}, [&] {
          if (job.reach) tile.widen(job.reach + 2 * block);
          if (!job.grad_positions.data && !job.grad_weights.data) return;
          memset(dots_, 0, 4 * tile.room() * sizeof(T));
          for_each_piece<kWide<T>, 4>(0, job.depth, [&](auto piece, i64 first) {
            this->template take_dots<decltype(s), decltype(piece)>(first);
          });
          write_gradients();
        });
      }
    });
  }

 private:
  template <class S, class Piece>
  __attribute__((noinline)) void take_dots(i64 first) const {
    constexpr int n = Piece::n, count = Piece::count;
    const auto& tile = this->tile_;
    const i64 taps = tile.taps(), depth = this->job_.depth, room = tile.room();
    const i64* corners = tile.corners(0);
    const S* const grads = this->job_.grad.as(S{}) + first;
    T* const dots = dots_;
    tile.template for_channels<S>(first, n * count, [&](i64 at, i64 slot, uintptr_t base) {
      Vector<T, n> grad[count];
      UNROLL for (int v = 0; v < count; ++v)
        grad[v] = read<n>(grads + slot * depth + v * n);
      for (const i64 end = at + taps; at < end; ++at) {
        const S* from[4];
        UNROLL for (int c = 0; c < 4; ++c)
          from[c] = at_distance<S>(base, corners[c * room + at]);
        Dots<T, n> sums;
        UNROLL for (int v = 0; v < count; ++v) {
          sums.add(grad[v], read<n>(from[0] + v * n), read<n>(from[1] + v * n),
                   read<n>(from[2] + v * n), read<n>(from[3] + v * n));
        }
        add_lane_sums<T, n>(sums.terms, dots + 4 * at);
      }
    });
  }

  void write_gradients() const {
    constexpr int n = kBlock<T>;
    const GatherJob& job = this->job_;
    const auto& tile = this->tile_;
    T *positions = results_, *weights = results_ + 2 * tile.room();
    const Block<T> zero{};
    const auto scale = [&](const int32_t* sizes) {
      return job.windowed ? zero + T(job.scale) : __builtin_convertvector(load<n>(sizes), Block<T>);
    };
    for (i64 at = 0; at < tile.samples(); at += n) {
      const Slopes<T> slopes(dots_ + 4 * at, load_block(tile.factors(0) + at),
                             load_block(tile.factors(1) + at));
      const Block<T> weight = load_block(tile.factors(2) + at);
      const auto counts = load_block(tile.factors(3) + at) != 0;
      const Block<T> y = counts ? slopes.y * weight * scale(tile.heights() + at) : zero;
      const Block<T> x = counts ? slopes.x * weight * scale(tile.widths() + at) : zero;
      store(positions + 2 * at, shuffle<Zip<n, 0>>(x, y));
      store(positions + 2 * at + n, shuffle<Zip<n, 1>>(x, y));
      store(weights + at, counts ? slopes.value : zero);
    }
    const i64 first = tile.first_slot() * job.taps;
    if (job.grad_positions.data)
      job.grad_positions.write_run(2 * first, positions, 2 * tile.samples());
    if (job.grad_weights.data) job.grad_weights.write_run(first, weights, tile.samples());
  }

  T *const dots_, *const results_;
};

// The value's gradient. Work items are some heads of a band of one image's pixels.
template <class T>
class GatherScatter {
 public:
  GatherScatter(const GatherJob& job, Scratch& scratch) : job_(job), tile_(job, scratch) {}
  static i64 items(const GatherJob& job) { return job.images * job.head_parts * job.bands; }

  void run(i64 item) {
    const i64 image = item / (job_.head_parts * job_.bands), channels = job_.heads * job_.depth;
    const i64* band = job_.band_table + 4 * (item / job_.head_parts % job_.bands);
    const Range heads = part_of(job_.heads, item % job_.head_parts, job_.head_parts);
    const Range pixels{band[0], band[1]}, taps{band[2], band[3]};
    T* const total = static_cast<T*>(job_.grad_value);
    for (i64 pixel = pixels.begin; pixel < pixels.end; ++pixel) {
      memset(total + (image * job_.pixels + pixel) * channels + heads.begin * job_.depth, 0,
             heads.size() * job_.depth * sizeof(T));
    }
    if (taps.size() == 0) return;
    tile_.aim(total, image, heads, taps, pixels);
    const i64 blocks = divide_up(job_.queries, kQueriesInBlock);
    const auto reaches = [&](i64 block) {
      if (!job_.reach) return true;
      const int32_t* reach = job_.reach + 2 * (image * blocks + block);
      return reach[0] < pixels.end && reach[1] >= pixels.begin;
    };
    for (i64 first = 0, end; first < blocks; first = end + 1) {
      for (end = first; end < blocks && reaches(end);) ++end;
      scatter({first * kQueriesInBlock, smaller(end * kQueriesInBlock, job_.queries)});
    }
  }

 private:
  void scatter(Range queries) {
    with_storage<T>(job_.grad.type, [&](auto s) {
      tile_.for_each_in(queries, [&] {
        for_each_piece<kWide<T>, 4>(0, job_.depth, [&](auto piece, i64 first) {
          this->template add_shares<decltype(s), decltype(piece)>(first);
        });
      });
    });
  }

  template <class S, class Piece>
  __attribute__((noinline)) void add_shares(i64 first) const {
    constexpr int n = Piece::n, count = Piece::count;
    const i64 taps = tile_.taps(), depth = job_.depth, room = tile_.room();
    const i64* corners = tile_.corners(0);
    const T* factors = tile_.factors(0);
    const S* const grads = job_.grad.as(S{}) + first;
    tile_.template for_channels<T>(first, n * count, [&](i64 at, i64 slot, uintptr_t base) {
      Vector<T, n> grad[count];
      UNROLL for (int v = 0; v < count; ++v)
        grad[v] = read<n>(grads + slot * depth + v * n);
      for (const i64 end = at + taps; at < end; ++at) {
        i64 distances[4];
        UNROLL for (int c = 0; c < 4; ++c)
          distances[c] = corners[c * room + at];
        if (!(distances[0] | distances[1] | distances[2] | distances[3])) continue;
        UNROLL for (int c = 0; c < 4; ++c) {
          T* to = at_distance<T>(base, distances[c]);
          const T factor = factors[c * room + at];
          UNROLL for (int v = 0; v < count; ++v) {
            store(to + v * n, load<n>(to + v * n) + factor * grad[v]);
          }
        }
      }
    });
  }

  const GatherJob& job_;
  GatherTile<T, kScatter> tile_;
};
