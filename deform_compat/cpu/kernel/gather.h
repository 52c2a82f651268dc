// What the gather's stages share. README.h defines the words, and draws bands in its section 6.
//
// The forward is one stage, gather_sums. The backward is two. gather_dots goes through the queries,
// for the gradients of positions and weights. gather_scatter goes through parts of the value, and
// adds up each pixel's gradient in the order of the queries. So no thread needs a copy of anything,
// and no result depends on how many threads there are.
#pragma once

#include "gather_tile.h"

constexpr i64 kQueriesInBundle = 16;

INLINE i64 bundles_per_image(const GatherJob& job) {
  return divide_up(job.queries, kQueriesInBundle);
}

INLINE Range queries_of(const GatherJob& job, Range bundles) {
  return {bundles.begin * kQueriesInBundle, smaller(bundles.end * kQueriesInBundle, job.queries)};
}

// The size of a piece, as compile-time constants.
template <int Lanes, int Vectors>
struct PieceSize {
  static constexpr int lanes = Lanes;
  static constexpr int vectors = Vectors;
};

// Covers first..end with pieces of this size, and what remains with ever smaller ones.
template <int Lanes, int Vectors, class Body>
INLINE void cover_with_pieces(i64 first, i64 end, Body body) {
  for (; first + Lanes * Vectors <= end; first += Lanes * Vectors) {
    body(PieceSize<Lanes, Vectors>{}, first);
  }
  if constexpr (Vectors > 1) {
    cover_with_pieces<Lanes, Vectors / 2>(first, end, body);
  } else if constexpr (Lanes > 4) {
    cover_with_pieces<Lanes / 2, 1>(first, end, body);
  } else if constexpr (Lanes > 1) {
    cover_with_pieces<1, 1>(first, end, body);
  }
}

// Calls body(PieceSize, first channel) for each piece of a head.
template <class T, class Body>
INLINE void for_each_piece(const GatherJob& job, Body body) {
  cover_with_pieces<kWide<T>, 4>(0, job.head_channels, body);
}

// The address of a corner, from the base that for_each_slot_in_piece gives and its distance.
template <class S>
INLINE S* corner_at(uintptr_t base, i64 distance) {
  return reinterpret_cast<S*>(base + distance);
}

// An item is a part of one image's bundles. Items are numbered as [image][query part].
template <class T, GatherStage Stage>
class QueryWorker {
 public:
  QueryWorker(const GatherJob& job, Scratch& scratch) : job_(job), tile_(job, scratch) {}
  static i64 items(const GatherJob& job) { return job.images * job.query_parts; }

 protected:
  // Aims the tile at the item's image of the value, and gives the item's queries.
  template <class S>
  Range begin_item(i64 item, S stored) {
    const Range all_heads{0, job_.heads};
    const Range all_taps{0, job_.taps};
    tile_.aim(job_.value.as(stored), item / job_.query_parts, all_heads, all_taps, /*band=*/{});
    const i64 query_part = item % job_.query_parts;
    return queries_of(job_, part_of(bundles_per_image(job_), query_part, job_.query_parts));
  }

  const GatherJob& job_;
  GatherTile<T, Stage> tile_;
};
