// Attention as a gather, as in ../attention.py. operators/attention/call.py gives the shapes.
#pragma once

#include "node.h"

class Attention {
 public:
  static constexpr const char* kName = "DeformAttention";
  static constexpr size_t kInputs = 4;

  explicit Attention(Attributes& attributes)
      : heads_(attributes.integer("heads", 1, kMostChannels)),
        head_channels_(attributes.integer("head_channels", 0, kMostChannels / heads_)),
        skips_nan_(attributes.integer("skips_nan", 0, 1)),
        levels_(attributes.within(attributes.length_of("points"), 1, kMostTaps)),
        points_(attributes.take<i64>(memory_, levels_)) {
    if (attributes.error()) return;
    attributes.integers("points", points_, levels_, 0, kMostTaps);
    for (i64 level = 0; level < levels_; ++level) taps_ += points_[level];
    attributes.within(taps_, 1, kMostTaps);
  }

  void compute(Run& run) const {
    const Tensor value = run.input(0), shapes = run.input(1);
    const Tensor locations = run.input(2), weights = run.input(3);
    const i64 images = value.shape[0], pixels = value.shape[1], queries = locations.shape[1];
    run.require(value.has_shape({images, pixels, heads_, head_channels_}),
                "deform_attention: value is not [batch, pixels, heads, channels], with the heads "
                "and channels that were exported");
    run.require(locations.has_shape({images, queries, heads_, taps_, 2}),
                "deform_attention: locations is not [batch, queries, heads, points, 2], with the "
                "batch of value, and the heads and points that were exported");
    run.require(weights.has_shape({images, queries, heads_, taps_}),
                "deform_attention: weights needs one value for each location");
    run.require(
        shapes.has_shape({levels_, 2}) &&
            (shapes.type == ort::kInt64 || shapes.type == ort::kInt32),
        "deform_attention: spatial_shapes must hold an integer (height, width) for each level");

    Scratch scratch;
    GatherTap* records = run.take<GatherTap>(scratch, taps_);
    if (run.error()) return;
    run.require(fill_taps(shapes, records) == pixels,
                "deform_attention: spatial_shapes must list the (height, width) of each level that "
                "value was joined from");

    GatherJob job{};
    job.images = images;
    job.pixels = pixels;
    job.queries = queries;
    job.heads = heads_;
    job.head_channels = head_channels_;
    job.taps = taps_;
    job.skips_nan = skips_nan_;
    job.tap_records = records;
    job.value = run.floats(value);
    job.positions = run.floats(locations);
    job.weights = run.floats(weights);
    run.compute(job, {images, queries, heads_ * head_channels_});
  }

 private:
  // Gives the pixels of all levels, or -1 if a side is out of range.
  i64 fill_taps(const Tensor& shapes, GatherTap* records) const {
    constexpr i64 kMostSide = 1 << 22;  // as in operators/attention/levels.py
    const auto side = [&](i64 at) -> i64 {
      if (shapes.type == ort::kInt32) return static_cast<const int32_t*>(shapes.data)[at];
      return static_cast<const i64*>(shapes.data)[at];
    };
    i64 pixels = 0;
    for (i64 level = 0; level < levels_; ++level) {
      const i64 height = side(2 * level), width = side(2 * level + 1);
      if (smaller(height, width) < 0 || larger(height, width) > kMostSide) return -1;
      for (i64 point = 0; point < points_[level]; ++point) {
        *records++ = {height, width, /*first_pixel=*/pixels, /*y=*/0, /*x=*/0};
      }
      pixels += height * width;
    }
    return pixels;
  }

  Scratch memory_;
  const i64 heads_, head_channels_;
  const i64 skips_nan_;
  const i64 levels_;
  i64* const points_;  // of each level
  i64 taps_ = 0;
};
