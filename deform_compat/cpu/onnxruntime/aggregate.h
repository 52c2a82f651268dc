// The aggregation as a gather, as in ../aggregate.py. operators/aggregate/call.py gives the shapes.
#pragma once

#include "node.h"

class Aggregate {
 public:
  static constexpr const char* kName = "DeformAggregate";
  static constexpr size_t kInputs = 3;

  explicit Aggregate(Attributes& attributes)
      : groups_(attributes.integer("groups", 1, kMostChannels)),
        group_channels_(attributes.integer("group_channels", 0, kMostChannels / groups_)),
        removes_center_(attributes.integer("remove_center", 0, 1)),
        scale_(attributes.real("offset_scale")) {
    attributes.integers("kernel_shape", kernel_, kAxes, 1, kMostTaps + 1);
    attributes.integers("strides", stride_, kAxes, 1, kMostStep);
    attributes.integers("pads", padding_, kAxes, 0, kMostStep);
    attributes.integers("dilations", dilation_, kAxes, 1, kMostStep);
    taps_ = attributes.within(kernel_[kY] * kernel_[kX] - removes_center_, 1, kMostTaps);
    attributes.within(larger(span(kY), span(kX)), 0, kMostSize);
  }

  void compute(Run& run) const {
    const Tensor input = run.input(0), offset = run.input(1), mask = run.input(2);
    const i64 images = input.shape[0], height = input.shape[1], width = input.shape[2];
    const i64 channels = groups_ * group_channels_;
    run.require(input.has_shape({images, height, width, channels}),
                "deform_aggregate: input is not [batch, height, width, channels], with the "
                "channels that were exported");
    run.require(height <= kMostSize - 2 * padding_[kY] && width <= kMostSize - 2 * padding_[kX],
                "deform_aggregate: a side of input, with its padding, is above 2**29");
    if (run.error()) return;

    const i64 rows = output_length(kY, height), columns = output_length(kX, width);
    run.require(rows > 0 && columns > 0,
                "deform_aggregate: the padded input is smaller than the dilated kernel");
    run.require(offset.has_shape({images, rows, columns, groups_ * taps_ * 2}) &&
                    mask.has_shape({images, rows, columns, groups_ * taps_}),
                "deform_aggregate: offset and mask need the batch of input, the height and width "
                "of the output, and the groups and taps that were exported");
    Scratch scratch;
    GatherTap* records = run.take<GatherTap>(scratch, taps_);
    if (run.error()) return;
    fill_taps(height, width, records);

    GatherJob job{};
    job.images = images;
    job.pixels = height * width;
    job.queries = rows * columns;
    job.heads = groups_;
    job.head_channels = group_channels_;
    job.taps = taps_;
    job.windowed = true;
    job.out_width = columns;
    job.origin_y = span(kY) / 2 - padding_[kY];
    job.origin_x = span(kX) / 2 - padding_[kX];
    job.stride_y = stride_[kY];
    job.stride_x = stride_[kX];
    job.scale = scale_;
    job.whole_scale = whole_scale();
    job.tap_records = records;
    job.value = run.floats(input);
    job.positions = run.floats(offset);
    job.weights = run.floats(mask);
    run.compute(job, {images, rows, columns, channels});
  }

 private:
  enum Axis { kY, kX, kAxes };

  // The distance from the kernel's first tap to its last.
  i64 span(Axis axis) const { return dilation_[axis] * (kernel_[axis] - 1); }

  // The division rounds towards zero, as operators/window.py explains.
  i64 output_length(Axis axis, i64 length) const {
    return (length + 2 * padding_[axis] - span(axis) - 1) / stride_[axis] + 1;
  }

  // The scale if the taps' scaled positions are integers of 32 bits, and otherwise 0.
  i64 whole_scale() const {
    const double longest = larger(kernel_[kY] * dilation_[kY], kernel_[kX] * dilation_[kX]);
    if (__builtin_fabs(scale_) * longest > kMostSize) return 0;
    const i64 whole = scale_;
    return whole == scale_ ? whole : 0;
  }

  // The taps run down each column of the kernel in turn.
  void fill_taps(i64 height, i64 width, GatherTap* records) const {
    for (i64 column = 0; column < kernel_[kX]; ++column) {
      for (i64 row = 0; row < kernel_[kY]; ++row) {
        if (removes_center_ && row == kernel_[kY] / 2 && column == kernel_[kX] / 2) continue;
        const i64 y = row * dilation_[kY] - span(kY) / 2;
        const i64 x = column * dilation_[kX] - span(kX) / 2;
        *records++ = {height, width, /*first_pixel=*/0, y, x};
      }
    }
  }

  const i64 groups_, group_channels_;
  const i64 removes_center_;
  const double scale_;
  i64 kernel_[kAxes], stride_[kAxes], padding_[kAxes], dilation_[kAxes];
  i64 taps_;
};
