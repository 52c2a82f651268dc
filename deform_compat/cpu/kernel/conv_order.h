// The order in which the convolution takes its output pixels. README.h defines the words, and draws
// a volume's patches in its section 4.
#pragma once

#include "job.h"

// A patch has about as many pixels as a tile, so a tile lies in one or two of them.
constexpr i64 kPatchRows = 3, kPatchColumns = 32;

struct Patch {
  i64 image, z;
  Range rows, columns;
  Range places;
};

// The patch that holds this place. Those at the bottom and at the right may be smaller.
INLINE Patch patch_at(const ConvJob& job, i64 place) {
  const i64 depth = job.z.out_length, height = job.y.out_length, width = job.x.out_length;
  const i64 most_rows = larger(kPatchRows, kPatchColumns / width);  // for a narrow volume
  Patch patch;
  patch.image = place / output_pixels(job);
  i64 rest = place % output_pixels(job);

  const i64 top = rest / (most_rows * depth * width) * most_rows;
  patch.rows = {top, smaller(top + most_rows, height)};
  rest -= top * depth * width;

  patch.z = rest / (patch.rows.size() * width);
  rest %= patch.rows.size() * width;

  const i64 left = rest / (patch.rows.size() * kPatchColumns) * kPatchColumns;
  patch.columns = {left, smaller(left + kPatchColumns, width)};
  rest -= left * patch.rows.size();

  patch.places = {place - rest, place - rest + patch.rows.size() * patch.columns.size()};
  return patch;
}

struct Stretch {
  i64 image;
  i64 first_pixel;  // in that image, as a tensor numbers them
  i64 count;
};

// The longest stretch that begins at this place, up to the end of its image or its patch.
template <int Rank>
INLINE Stretch stretch_from(const ConvJob& job, i64 place) {
  if constexpr (Rank == 2) {
    const i64 first_pixel = place % output_pixels(job);
    return {place / output_pixels(job), first_pixel, output_pixels(job) - first_pixel};
  } else {
    const Patch patch = patch_at(job, place);
    const i64 y = patch.rows.begin + (place - patch.places.begin) / patch.columns.size();
    const i64 x = patch.columns.begin + (place - patch.places.begin) % patch.columns.size();
    const i64 first_pixel = (patch.z * job.y.out_length + y) * job.x.out_length + x;
    const bool has_whole_rows = patch.columns.size() == job.x.out_length;
    const i64 count = has_whole_rows ? patch.places.end - place : patch.columns.end - x;
    return {patch.image, first_pixel, count};
  }
}

// Calls body(Stretch) for each of the stretches that make up these places.
template <int Rank, class Body>
INLINE void for_each_stretch(const ConvJob& job, Range places, Body body) {
  for (i64 place = places.begin; place < places.end;) {
    Stretch stretch = stretch_from<Rank>(job, place);
    stretch.count = smaller(stretch.count, places.end - place);
    body(stretch);
    place += stretch.count;
  }
}
