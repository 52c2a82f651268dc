// Locates the samples of the aggregation and of attention. They read the value where it lies.
#pragma once

#include "bilinear.h"
#include "job.h"

constexpr i64 kQueriesInBlock = 16;
constexpr i64 kRowsAhead = 8;  // further than most samples stray from their query

enum GatherPass { kSums, kDots, kScatter };

// A slot is one head of one query. A tile is some slots, with a range of their taps.
template <class T, GatherPass Pass>
class GatherTile {
 public:
  using Integers = Vector<int32_t, kWide<T>>;

  GatherTile(const GatherJob& job, Scratch& scratch)
      : job_(job),
        room_(round_up(larger(kSamplesAtOnce, job.taps) + kWide<T>, 16) | 16),
        positions_(scratch.take<T>(2 * room_)),
        weights_(scratch.take<T>(room_)),
        centers_(scratch.take<int32_t>(2 * room_)),
        whole_shifts_(scratch.take<int32_t>(2 * room_)),
        shifts_(scratch.take<T>(2 * room_)),
        sizes_(scratch.take<int32_t>(3 * room_)),
        factors_(scratch.take<T>(4 * room_)),
        cells_(scratch.take<int32_t>(2 * room_)),
        corners_(scratch.take<i64>(4 * room_)),
        nowhere_(scratch.take<T>(job.heads * job.depth)) {
    if (scratch.failed()) return;
    memset(positions_, 0, 2 * room_ * sizeof(T));
    memset(weights_, 0, room_ * sizeof(T));
    memset(centers_, 0, 2 * room_ * sizeof(int32_t));
    memset(nowhere_, 0, job.heads * job.depth * sizeof(T));
  }

  // Corners will be those of `pixels` in `maps`, a tensor shaped like the value.
  template <class S>
  void aim(const S* maps, i64 image, Range heads, Range taps, Range pixels) {
    image_ = image, heads_ = heads, pixels_ = pixels, item_bytes_ = sizeof(S);
    const S* first = maps + image * job_.pixels * job_.heads * job_.depth;
    distance_ = reinterpret_cast<uintptr_t>(first) - reinterpret_cast<uintptr_t>(nowhere_);
    maps_ = maps, lead_ = kRowsAhead * job_.tap_table[1] * job_.heads;
    // The next image's gradient may be another thread's, and fetching it would slow both.
    const i64 images = Pass == kScatter ? image + 1 : job_.images;
    fetched_end_ = job_.queries == job_.pixels ? images * job_.pixels * job_.heads : 0;
    if (taps.begin == taps_.begin && taps.end == taps_.end) return;
    taps_ = taps;
    for (i64 at = 0, tap = taps.begin; at < room_; ++at) {
      const i64* row = job_.tap_table + 5 * tap;
      for (int i = 0; i < 3; ++i) sizes_[i * room_ + at] = row[i];
      for (int axis = 0; axis < 2; ++axis) {
        whole_shifts_[axis * room_ + at] = job_.whole_scale * row[3 + axis];
        shifts_[axis * room_ + at] = job_.whole_scale ? 0 : row[3 + axis];
      }
      if (++tap == taps.end) tap = taps.begin;
    }
  }

  // Calls body() with this tile set to each tile of the queries in turn.
  template <class Body>
  INLINE void for_each_in(Range queries, Body body) {
    const i64 total = queries.size() * heads_.size();
    const i64 most = larger(kSamplesAtOnce / taps_.size(), 1);
    for (i64 done = 0; done < total; done += slots_) {
      slots_ = smaller(most, total - done);
      query_ = queries.begin + done / heads_.size(), head_ = heads_.begin + done % heads_.size();
      load();
      job_.windowed ? weigh<true>() : weigh<false>();
      find_corners();
      body();
    }
  }

  // Calls body(its first sample in the tile, its number in the batch, its head) for each slot.
  template <class Body>
  INLINE void for_each_slot(Body body) const {
    const i64 step = taps_.size(), end = samples();
    const Range heads = heads_;
    const i64 skipped = job_.heads - heads.size();
    for (i64 at = 0, slot = first_slot(), head = head_; at < end; at += step, ++slot) {
      body(at, slot, head);
      if (++head == heads.end) head = heads.begin, slot += skipped;
    }
  }

  // As for_each_slot, but the last argument is what corners() count from, for `count` channels.
  // Where the queries are the pixels, samples move down the maps with them, in an order that the
  // hardware cannot foresee. So it fetches those channels a few rows further down.
  template <class S, class Body>
  INLINE void for_channels(i64 first, i64 count, Body body) const {
    const i64 depth = job_.depth;
    const uintptr_t nowhere = reinterpret_cast<uintptr_t>(nowhere_) + first * sizeof(S);
    for_each_slot([&](i64 at, i64 slot, i64 head) __attribute__((always_inline)) {
      if (slot + lead_ < fetched_end_) {
        const i64 start = (slot + lead_) * depth + first;
        for (i64 c = 0; c < count; c += 64 / sizeof(S)) prefetch<S>(maps_, start + c);
      }
      body(at, slot, nowhere + head * depth * sizeof(S));
    });
  }

  i64 taps() const { return taps_.size(); }
  i64 samples() const { return slots_ * taps_.size(); }
  i64 room() const { return room_; }
  i64 first_slot() const { return (image_ * job_.queries + query_) * job_.heads + head_; }

  // Top left, top right, bottom left and bottom right, in bytes from nowhere_. A corner that is
  // off its map stays there, so no access needs a test and no NaN leaks into it.
  const i64* corners(int corner) const { return corners_ + corner * room_; }
  // Each corner's weight. For kDots: down, right, the sample's weight, and whether it counts.
  const T* factors(int index) const { return factors_ + index * room_; }
  const int32_t* heights() const { return sizes_; }
  const int32_t* widths() const { return sizes_ + room_; }

  // Widens `reach` to the pixels that this tile may touch.
  void widen(int32_t* reach) const {
    int32_t lowest = reach[0], highest = reach[1];
    const int32_t *rows = cells_, *columns = cells_ + room_, *lines = widths(),
                  *starts = lines + room_;
    for (i64 at = 0, end = samples(); at < end; ++at) {
      const int32_t cell = starts[at] + rows[at] * lines[at] + columns[at];
      const int32_t low = rows[at] < -1 ? INT32_MAX : cell,
                    high = rows[at] < -1 ? -1 : cell + lines[at] + 1;
      lowest = low < lowest ? low : lowest, highest = high > highest ? high : highest;
    }
    reach[0] = lowest, reach[1] = highest;
  }

 private:
  static constexpr i64 kSamplesAtOnce = 144;

  void load() {
    const i64 taps = taps_.size(), all = job_.taps, first = taps_.begin;
    if (taps == all && heads_.size() == job_.heads) {
      const i64 at = first_slot() * all;
      const bool whole = at + room_ <= job_.images * job_.queries * job_.heads * all;
      read_positions_ = run_of(job_.positions, 2 * at, 2 * samples(), whole, positions_);
      read_weights_ = run_of(job_.weights, at, samples(), whole, weights_);
    } else {
      read_positions_ = positions_, read_weights_ = weights_;
      with_storage<T>(job_.positions.type, [&](auto s) {
        for_each_slot([&](i64 at, i64 slot, i64) {
          convert<T>(positions_ + 2 * at, job_.positions.as(s) + 2 * (slot * all + first),
                     2 * taps);
        });
      });
      with_storage<T>(job_.weights.type, [&](auto s) {
        for_each_slot([&](i64 at, i64 slot, i64) {
          convert<T>(weights_ + at, job_.weights.as(s) + slot * all + first, taps);
        });
      });
    }
    if (job_.windowed) place_windows();
  }

  // In place if it has the arithmetic's type and `whole` vectors can be read, else in `spare`.
  static INLINE const T* run_of(const Stored& tensor, i64 at, i64 count, bool whole, T* spare) {
    with_storage<T>(tensor.type,
                    [&](auto s) { prefetch<decltype(s)>(tensor.data, at + 2 * count, count); });
    if (tensor.type == kFull && whole) return tensor.as(T{}) + at;
    tensor.read_run(spare, at, count);
    return spare;
  }

  void place_windows() {
    i64 y = query_ / job_.out_width, x = query_ % job_.out_width;
    for (i64 at = 0, slots = heads_.end - head_; at < samples(); slots = heads_.size()) {
      const i64 end = smaller(at + slots * taps_.size(), samples());
      const Integers center_y = Integers{} + int32_t(job_.origin_y + y * job_.stride_y);
      const Integers center_x = Integers{} + int32_t(job_.origin_x + x * job_.stride_x);
      for (i64 i = at; i < end; i += kWide<T>) {
        store(centers_ + i, center_y), store(centers_ + room_ + i, center_x);
      }
      at = end;
      if (++x == job_.out_width) x = 0, ++y;
    }
  }

  // Only coordinates known to be near their map become integers.
  template <bool Windowed>
  __attribute__((noinline)) void weigh() const {
    constexpr int n = kWide<T>;
    using V = Wide<T>;
    const i64 room = room_, end = samples();
    const T *positions = read_positions_, *weights = read_weights_, *shifts = shifts_;
    const int32_t *sizes = sizes_, *centers = centers_, *whole_shifts = whole_shifts_;
    const bool skips_nan = job_.skips_nan;
    int32_t* const cells = cells_;
    T* const factors = factors_;
    const T scale = job_.scale;
    const V zero{};
    for (i64 at = 0; at < end; at += n) {
      const V a = ::load<n>(positions + 2 * at), b = ::load<n>(positions + 2 * at + n);
      V x = shuffle<Alternate<0>>(a, b), y = shuffle<Alternate<1>>(a, b);
      const Integers rows = ::load<n>(sizes + at), columns = ::load<n>(sizes + room + at);
      V weight = ::load<n>(weights + at), counts = zero + 1, down, right;
      Integers top, left;
      if constexpr (Windowed) {
        const auto coordinate = [&](i64 i, V offset) {
          return Coordinate<V>(::load<n>(centers + i) + ::load<n>(whole_shifts + i),
                               scale * (::load<n>(shifts + i) + offset));
        };
        const Coordinate<V> row = coordinate(at, y), column = coordinate(room + at, x);
        const Integers near =
            row.reaches(rows) & column.reaches(columns) & ~(row.on_edge() | column.on_edge());
        top = near ? row.pixel : Integers{} - 2, left = column.pixel & near;
        down = ((y != y) | (x != x)) ? zero + T(__builtin_nan("")) : row.rest, right = column.rest;
      } else {
        const V height = __builtin_convertvector(rows, V),
                width = __builtin_convertvector(columns, V);
        const V undefined = (y - y) + (x - x);  // NaN unless both are finite
        y = y * height - T(0.5), x = x * width - T(0.5);
        const auto near = (y > -1) & (y < height) & (x > -1) & (x < width);
        const V row = floor_of(near ? y : zero - 2), column = floor_of(near ? x : zero);
        top = __builtin_convertvector(row, Integers),
        left = __builtin_convertvector(column, Integers);
        down = near ? y - row : zero, right = near ? x - column : zero,
        counts = near ? counts : zero;
        weight = skips_nan ? (near ? weight : zero) : weight + undefined;
      }
      if constexpr (Pass == kDots) {
        store(factors + at, down), store(factors + room + at, right);
        store(factors + 2 * room + at, weight);
        store(factors + 3 * room + at, counts);
      } else {
        const V upper = (1 - down) * weight, lower = down * weight;
        store(factors + at, upper * (1 - right)), store(factors + room + at, upper * right);
        store(factors + 2 * room + at, lower * (1 - right));
        store(factors + 3 * room + at, lower * right);
      }
      store(cells + at, top);
      store(cells + room + at, left);
    }
  }

  // Half a vector at a time, since the distances have 64 bits.
  __attribute__((noinline)) void find_corners() {
    constexpr int n = VECTOR_BYTES / 8;
    using Long = Vector<uint64_t, n>;
    const i64 room = room_, end = samples();
    const int32_t *sizes = sizes_, *cells = cells_;
    i64* const corners = corners_;
    const uint64_t bytes = job_.heads * job_.depth * item_bytes_, distance = distance_;
    const auto lengthened = [](const int32_t* from) {
      return bits_as<Long>(sign_extended<n>(::load<n>(from)));
    };
    for (i64 at = 0; at < end; at += n) {
      const Long row = lengthened(cells + at), column = lengthened(cells + room + at);
      const Long lines = lengthened(sizes + at), line = lengthened(sizes + room + at);
      const Long cell = lengthened(sizes + 2 * room + at) + short_product<n>(row, line) + column;
      const Long first = short_product<n>(cell, Long{} + bytes) + distance,
                 down = short_product<n>(line, Long{} + bytes);
      UNROLL for (int corner = 0; corner < 4; ++corner) {
        const Long pixel = (corner < 2 ? cell : cell + line) + corner % 2;
        auto inside = (row + corner / 2 < lines) & (column + corner % 2 < line);
        if constexpr (Pass == kScatter) inside &= pixel - pixels_.begin < uint64_t(pixels_.size());
        const Long place = (corner < 2 ? first : first + down) + corner % 2 * bytes;
        store(corners + corner * room + at, bits_as<Vector<i64, n>>(inside ? place : Long{}));
      }
    }
  }

  const GatherJob& job_;
  const i64 room_;
  T *const positions_, *const weights_;
  int32_t *const centers_, *const whole_shifts_;
  T* const shifts_;
  int32_t* const sizes_;
  T* const factors_;
  int32_t* const cells_;  // each sample's row, then each one's column
  i64* const corners_;
  T* const nowhere_;
  const T *read_positions_ = nullptr, *read_weights_ = nullptr;
  const void* maps_ = nullptr;
  i64 lead_ = 0, fetched_end_ = 0;  // in slots
  Range heads_{}, taps_{}, pixels_{};
  i64 image_ = 0, query_ = 0, head_ = 0, slots_ = 0, item_bytes_ = 0, distance_ = 0;
};
