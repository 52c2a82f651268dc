// A tile of the gather: consecutive slots, with their samples located. README.h defines the words.
//
// The value has no border of zeros, since it is read where it lies. Instead each tile has one dummy
// pixel, and a corner is held as its distance in bytes from that. A corner off its level has the
// distance 0. So no access needs a test, and no NaN of the value leaks into such a corner. The
// dummy stays zero in the stages that read, and takes what gather_scatter drops.
#pragma once

#include "bilinear.h"
#include "job.h"

enum GatherStage { kSums, kDots, kScatter };

constexpr Reach kEmptyReach{/*lowest=*/INT32_MAX, /*highest=*/-1};

// Its arrays have capacity() values for each of their rows, in the order [slot][tap].
template <class T, GatherStage Stage>
class GatherTile {
 public:
  GatherTile(const GatherJob& job, Scratch& scratch)
      : job_(job),
        capacity_(odd_lines<float>(larger(kSamplesInTile, job.taps) + kWide<T>)),
        spare_positions_(scratch.take<T>(2 * capacity_)),
        spare_weights_(scratch.take<T>(capacity_)),
        centers_(scratch.take<int32_t>(2 * capacity_)),
        whole_shifts_(scratch.take<int32_t>(2 * capacity_)),
        shifts_(scratch.take<T>(2 * capacity_)),
        levels_(scratch.take<int32_t>(3 * capacity_)),
        factors_(scratch.take<T>(4 * capacity_)),
        top_lefts_(scratch.take<int32_t>(2 * capacity_)),
        corner_distances_(scratch.take<i64>(4 * capacity_)),
        dummy_pixel_(scratch.take<T>(job.heads * job.head_channels)) {
    if (scratch.failed()) return;
    // The last vector of a tile reads on past its samples.
    memset(spare_positions_, 0, 2 * capacity_ * sizeof(T));
    memset(spare_weights_, 0, capacity_ * sizeof(T));
    memset(centers_, 0, 2 * capacity_ * sizeof(int32_t));
    memset(dummy_pixel_, 0, job.heads * job.head_channels * sizeof(T));
  }

  // From here on, tiles have these heads and taps, and their corners lie in one image of `target`,
  // which is the value or its gradient. In gather_scatter, corners outside `band` are dropped.
  template <class S>
  void aim(const S* target, i64 image, Range heads, Range taps, Range band) {
    image_ = image;
    heads_ = heads;
    band_ = band;
    value_bytes_ = sizeof(S);
    const S* first_pixel = target + image * job_.pixels * job_.heads * job_.head_channels;
    image_distance_ =
        reinterpret_cast<uintptr_t>(first_pixel) - reinterpret_cast<uintptr_t>(dummy_pixel_);
    plan_prefetching(target, image);
    if (taps.begin != taps_.begin || taps.end != taps_.end) repeat_taps(taps);
  }

  // Makes this each tile of the queries in turn, and calls body().
  template <class Body>
  INLINE void for_each_tile(Range queries, Body body) {
    const i64 all_slots = queries.size() * heads_.size();
    const i64 most_slots = larger(kSamplesInTile / taps_.size(), 1);
    for (i64 done = 0; done < all_slots; done += slots_) {
      slots_ = smaller(most_slots, all_slots - done);
      first_query_ = queries.begin + done / heads_.size();
      first_head_ = heads_.begin + done % heads_.size();
      read_samples();
      if (job_.windowed) {
        locate</*Windowed=*/true>();
      } else {
        locate</*Windowed=*/false>();
      }
      find_corner_distances();
      body();
    }
  }

  // Calls body(at, slot, base) for each slot, whose samples begin at `at` in the tile's arrays.
  // A corner's distance plus `base` is the address of the piece's channels in the slot's head.
  template <class S, class Body>
  INLINE void for_each_slot_in_piece(i64 first_channel, i64 channels, Body body) const {
    const i64 head_channels = job_.head_channels;
    const uintptr_t dummy = reinterpret_cast<uintptr_t>(dummy_pixel_) + first_channel * sizeof(S);
    for_each_slot([&](i64 at, i64 slot, i64 head) __attribute__((always_inline)) {
      if (slot + slots_ahead_ < prefetch_end_) {
        const i64 start = (slot + slots_ahead_) * head_channels + first_channel;
        for (i64 channel = 0; channel < channels; channel += kValuesInLine<S>) {
          prefetch<S>(target_, start + channel);
        }
      }
      body(at, slot, dummy + head * head_channels * sizeof(S));
    });
  }

  i64 taps() const { return taps_.size(); }
  i64 samples() const { return slots_ * taps_.size(); }
  i64 capacity() const { return capacity_; }
  i64 first_slot() const {
    return (image_ * job_.queries + first_query_) * job_.heads + first_head_;
  }

  // These two have a row for each corner. The weights include the sample's own.
  const i64* corner_distances() const { return corner_distances_; }
  const T* corner_weights() const { return factors_; }

  // gather_dots gets these four in the place of the corners' weights.
  const T* down() const { return factors_; }  // the fraction of y
  const T* right() const { return factors_ + capacity_; }
  const T* sample_weights() const { return factors_ + 2 * capacity_; }
  const T* has_gradient() const { return factors_ + 3 * capacity_; }  // 1 or 0

  // The size of each sample's level.
  const int32_t* heights() const { return levels_; }
  const int32_t* widths() const { return levels_ + capacity_; }

  // Extends `reach` to all pixels that this tile may touch.
  void extend_reach(Reach& reach) const {
    int32_t lowest = reach.lowest;
    int32_t highest = reach.highest;
    const int32_t* tops = top_lefts_;
    const int32_t* lefts = top_lefts_ + capacity_;
    const int32_t* level_widths = widths();
    const int32_t* first_pixels = level_widths + capacity_;
    for (i64 at = 0, end = samples(); at < end; ++at) {
      const int32_t top_left = first_pixels[at] + tops[at] * level_widths[at] + lefts[at];
      const bool is_outside = tops[at] <= kOutside;
      const int32_t low = is_outside ? kEmptyReach.lowest : top_left;
      const int32_t high = is_outside ? kEmptyReach.highest : top_left + level_widths[at] + 1;
      lowest = low < lowest ? low : lowest;
      highest = high > highest ? high : highest;
    }
    reach = {lowest, highest};
  }

 private:
  static constexpr i64 kSamplesInTile = 144;  // unless one slot has more
  static constexpr int kOutside = -2;         // A sample with this top has no corner in its level.

  // Where the queries are the value's pixels, samples move down the levels with them, in an order
  // that the hardware cannot foresee. So each slot prefetches its own head some rows further down.
  INLINE void plan_prefetching(const void* target, i64 image) {
    constexpr i64 kRowsAhead = 8;  // Most samples stray less far from their query.
    target_ = target;
    slots_ahead_ = kRowsAhead * job_.tap_records[0].width * job_.heads;
    // The next image's gradient may be another thread's, and fetching it would slow both.
    const i64 end_image = Stage == kScatter ? image + 1 : job_.images;
    prefetch_end_ = job_.queries == job_.pixels ? end_image * job_.pixels * job_.heads : 0;
  }

  // Writes the taps' records again and again along the arrays, so that vectors can load them.
  INLINE void repeat_taps(Range taps) {
    taps_ = taps;
    const i64 whole_scale = job_.whole_scale;
    for (i64 at = 0, tap = taps.begin; at < capacity_; ++at) {
      const GatherTap& record = job_.tap_records[tap];
      levels_[at] = record.height;
      levels_[capacity_ + at] = record.width;
      levels_[2 * capacity_ + at] = record.first_pixel;
      whole_shifts_[at] = whole_scale * record.y;
      whole_shifts_[capacity_ + at] = whole_scale * record.x;
      shifts_[at] = whole_scale ? 0 : record.y;
      shifts_[capacity_ + at] = whole_scale ? 0 : record.x;
      if (++tap == taps.end) tap = taps.begin;
    }
  }

  // Calls body(at, slot, head) for each slot, whose samples begin at `at` in the tile's arrays.
  template <class Body>
  INLINE void for_each_slot(Body body) const {
    const i64 taps = taps_.size();
    const i64 end = samples();
    const Range heads = heads_;
    const i64 other_heads = job_.heads - heads.size();
    for (i64 at = 0, slot = first_slot(), head = first_head_; at < end; at += taps, ++slot) {
      body(at, slot, head);
      if (++head == heads.end) {
        head = heads.begin;
        slot += other_heads;
      }
    }
  }

  // Points positions_ and weights_ at the tile's samples, and fills centers_.
  void read_samples() {
    if (taps_.size() == job_.taps && heads_.size() == job_.heads) {
      read_adjacent_samples();
    } else {
      read_samples_by_slot();
    }
    if (job_.windowed) place_windows();
  }

  INLINE void read_adjacent_samples() {
    const i64 at = first_slot() * job_.taps;
    const bool may_overrun = at + capacity_ <= job_.images * job_.queries * job_.heads * job_.taps;
    positions_ = values_of(job_.positions, 2 * at, 2 * samples(), may_overrun, spare_positions_);
    weights_ = values_of(job_.weights, at, samples(), may_overrun, spare_weights_);
  }

  // The values stay where they lie if they have the type T and a vector may read on past them.
  // Otherwise they are copied into `spare`.
  static INLINE const T* values_of(const Stored& tensor, i64 at, i64 count, bool may_overrun,
                                   T* spare) {
    with_storage<T>(tensor.type, [&](auto stored) {
      prefetch<decltype(stored)>(tensor.data, at + 2 * count, count);  // for the tile after next
    });
    if (tensor.type == kArithmeticType && may_overrun) return tensor.as(T{}) + at;
    tensor.read_values(spare, at, count);
    return spare;
  }

  INLINE void read_samples_by_slot() {
    const i64 taps = taps_.size();
    const i64 all_taps = job_.taps;
    const i64 first_tap = taps_.begin;
    positions_ = spare_positions_;
    weights_ = spare_weights_;
    with_storage<T>(job_.positions.type, [&](auto stored) {
      for_each_slot([&](i64 at, i64 slot, i64) {
        const auto* from = job_.positions.as(stored) + 2 * (slot * all_taps + first_tap);
        convert<T>(spare_positions_ + 2 * at, from, 2 * taps);
      });
    });
    with_storage<T>(job_.weights.type, [&](auto stored) {
      for_each_slot([&](i64 at, i64 slot, i64) {
        const auto* from = job_.weights.as(stored) + slot * all_taps + first_tap;
        convert<T>(spare_weights_ + at, from, taps);
      });
    });
  }

  // Gives all samples of each query the centre of its window. A vector that writes past a query's
  // samples is overwritten by the next query's.
  void place_windows() {
    i64 y = first_query_ / job_.out_width;
    i64 x = first_query_ % job_.out_width;
    i64 query_slots = heads_.end - first_head_;
    for (i64 begin = 0; begin < samples();) {
      const i64 end = smaller(begin + query_slots * taps_.size(), samples());
      const Indices<T> center_y = Indices<T>{} + int32_t(job_.origin_y + y * job_.stride_y);
      const Indices<T> center_x = Indices<T>{} + int32_t(job_.origin_x + x * job_.stride_x);
      for (i64 at = begin; at < end; at += kWide<T>) {
        store(centers_ + at, center_y);
        store(centers_ + capacity_ + at, center_x);
      }
      begin = end;
      query_slots = heads_.size();
      if (++x == job_.out_width) {
        x = 0;
        ++y;
      }
    }
  }

  // Fills top_lefts_ and factors_, by the two formulas in job.h. Members are copied to locals,
  // which need not be loaded again after each store.
  template <bool Windowed>
  NOINLINE void locate() const {
    constexpr int lanes = kWide<T>;
    using V = Wide<T>;
    const i64 capacity = capacity_;
    const i64 end = samples();
    const T* positions = positions_;
    const T* weights = weights_;
    const T* shifts = shifts_;
    const int32_t* levels = levels_;
    const int32_t* centers = centers_;
    const int32_t* whole_shifts = whole_shifts_;
    const bool skips_nan = job_.skips_nan;
    int32_t* const top_lefts = top_lefts_;
    T* const factors = factors_;
    const T scale = job_.scale;
    const V zero{};

    for (i64 at = 0; at < end; at += lanes) {
      const V front = load<lanes>(positions + 2 * at);
      const V back = load<lanes>(positions + 2 * at + lanes);
      const V given_x = shuffle<EvenLanes>(front, back);
      const V given_y = shuffle<OddLanes>(front, back);
      const Indices<T> heights = load<lanes>(levels + at);
      const Indices<T> widths = load<lanes>(levels + capacity + at);
      V weight = load<lanes>(weights + at);
      V has_gradient = zero + 1;
      V down, right;
      Indices<T> top, left;

      if constexpr (Windowed) {
        const auto coordinate = [&](i64 at, V given) {
          return Coordinate<V>(load<lanes>(centers + at) + load<lanes>(whole_shifts + at),
                               scale * (load<lanes>(shifts + at) + given));
        };
        const Coordinate<V> y = coordinate(at, given_y);
        const Coordinate<V> x = coordinate(capacity + at, given_x);
        const Indices<T> inside =
            y.touches(heights) & x.touches(widths) & ~(y.on_edge() | x.on_edge());
        top = inside ? y.pixel : Indices<T>{} + kOutside;
        left = x.pixel & inside;
        const auto is_nan = (given_y != given_y) | (given_x != given_x);
        down = is_nan ? zero + T(__builtin_nan("")) : y.fraction;
        right = x.fraction;
      } else {
        const V height = __builtin_convertvector(heights, V);
        const V width = __builtin_convertvector(widths, V);
        const V nan_unless_finite = (given_y - given_y) + (given_x - given_x);
        const V y = given_y * height - T(0.5);
        const V x = given_x * width - T(0.5);
        const auto inside = (y > -1) & (y < height) & (x > -1) & (x < width);
        // A coordinate outside its level is replaced first, since it might not fit an integer.
        const V whole_y = floor_of(inside ? y : zero + T(kOutside));
        const V whole_x = floor_of(inside ? x : zero);
        top = __builtin_convertvector(whole_y, Indices<T>);
        left = __builtin_convertvector(whole_x, Indices<T>);
        down = inside ? y - whole_y : zero;
        right = inside ? x - whole_x : zero;
        has_gradient = inside ? has_gradient : zero;
        if (skips_nan) {
          weight = inside ? weight : zero;
        } else {
          weight = weight + nan_unless_finite;
        }
      }

      if constexpr (Stage == kDots) {
        store(factors + at, down);
        store(factors + capacity + at, right);
        store(factors + 2 * capacity + at, weight);
        store(factors + 3 * capacity + at, has_gradient);
      } else {
        const V upper = (1 - down) * weight;
        const V lower = down * weight;
        store(factors + at, upper * (1 - right));
        store(factors + capacity + at, upper * right);
        store(factors + 2 * capacity + at, lower * (1 - right));
        store(factors + 3 * capacity + at, lower * right);
      }
      store(top_lefts + at, top);
      store(top_lefts + capacity + at, left);
    }
  }

  // Fills corner_distances_. The lanes are unsigned, so a negative coordinate is a huge one, and
  // one comparison covers both ends of a range.
  NOINLINE void find_corner_distances() {
    constexpr int lanes = kWide<i64>;
    using Unsigned = Vector<uint64_t, lanes>;
    const i64 capacity = capacity_;
    const i64 end = samples();
    const int32_t* levels = levels_;
    const int32_t* top_lefts = top_lefts_;
    i64* const distances = corner_distances_;
    const uint64_t pixel_bytes = job_.heads * job_.head_channels * value_bytes_;
    const uint64_t image_distance = image_distance_;
    const auto load_unsigned = [](const int32_t* from) {
      return bits_as<Unsigned>(sign_extended<lanes>(load<lanes>(from)));
    };

    for (i64 at = 0; at < end; at += lanes) {
      const Unsigned top = load_unsigned(top_lefts + at);
      const Unsigned left = load_unsigned(top_lefts + capacity + at);
      const Unsigned height = load_unsigned(levels + at);
      const Unsigned width = load_unsigned(levels + capacity + at);
      const Unsigned first_pixel = load_unsigned(levels + 2 * capacity + at);
      const Unsigned top_left = first_pixel + short_product<lanes>(top, width) + left;
      const Unsigned top_distance =
          short_product<lanes>(top_left, Unsigned{} + pixel_bytes) + image_distance;
      const Unsigned row_bytes = short_product<lanes>(width, Unsigned{} + pixel_bytes);
      UNROLL for (int corner = 0; corner < 4; ++corner) {
        const Unsigned pixel = (corner < 2 ? top_left : top_left + width) + corner % 2;
        auto inside = (top + corner / 2 < height) & (left + corner % 2 < width);
        if constexpr (Stage == kScatter) inside &= pixel - band_.begin < uint64_t(band_.size());
        const Unsigned distance =
            (corner < 2 ? top_distance : top_distance + row_bytes) + corner % 2 * pixel_bytes;
        store(distances + corner * capacity + at,
              bits_as<Vector<i64, lanes>>(inside ? distance : Unsigned{}));
      }
    }
  }

  const GatherJob& job_;
  const i64 capacity_;

  // The comment on each array names its rows.
  T *const spare_positions_, *const spare_weights_;  // for those that cannot be read in place
  int32_t* const centers_;                           // y and x of the window's centre
  int32_t* const whole_shifts_;  // the tap's y and x times a whole scale; else zero
  T* const shifts_;              // the tap's y and x under any other scale; else zero
  int32_t* const levels_;        // the level's height, width and first pixel
  T* const factors_;             // see corner_weights() and down()
  int32_t* const top_lefts_;     // y and x of the top left corner
  i64* const corner_distances_;
  T* const dummy_pixel_;

  // The tile's given samples.
  const T* positions_ = nullptr;
  const T* weights_ = nullptr;

  // plan_prefetching sets these.
  const void* target_ = nullptr;
  i64 slots_ahead_ = 0;
  i64 prefetch_end_ = 0;  // a slot

  // aim sets these.
  Range heads_{}, taps_{}, band_{};
  i64 image_ = 0;
  i64 value_bytes_ = 0;
  i64 image_distance_ = 0;  // in bytes, from the dummy pixel to the image's first pixel

  // for_each_tile sets these.
  i64 first_query_ = 0;
  i64 first_head_ = 0;
  i64 slots_ = 0;
};
