// What Python hands over. ../jobs.py has the same fields in the same order, and README.h defines
// the words. A null pointer stands for an absent tensor, or for a gradient that is not wanted.
#pragma once

#include "storage.h"
#include "threads.h"

struct Job {
  Team team;
  i64 first_item;  // where a stage goes on after a pause
};

// A tensor seen as [image][channel][pixel]. Its channel_step or its pixel_step is 1, unless it has
// only one channel.
struct Maps : Stored {
  i64 image_step, channel_step, pixel_step;
};

// How the convolution multiplies. ../plan.py has the same values.
enum Method : i64 {
  kColumns,        // the plain product, in T
  kDepthwise,      // no product, since each output reads one channel; forward only
  kBfloat16Pairs,  // pairs, on AVX512-BF16
  kPairsOnAmx,     // pairs, on AMX; forward only
};

// One axis of the convolution's input, with the window that slides along it.
struct WindowAxis {
  i64 length, out_length;
  i64 kernel, stride, padding, dilation;
};

// Where in the input an output pixel's window begins.
INLINE i64 window_start(const WindowAxis& axis, i64 output) {
  return output * axis.stride - axis.padding;
}

struct ConvJob : Job {
  // The layer.
  i64 images;  // in this run
  i64 channels, outputs;
  i64 groups, offset_groups;
  i64 rank;            // 2, or 3 for a volume
  WindowAxis z, y, x;  // With rank 2, z describes a single slice.
  i64 taps;
  i64 zero_edge;  // whether a sample at exactly -1 has no slope; in torchvision it has one

  // The plan.
  i64 chunk_channels;
  i64 tile_pixels;  // at most; a whole number of wide vectors
  i64 pixel_parts;
  i64 output_parts;  // forward only
  i64 tail_pixels;   // forward only
  i64 method;        // a Method
  i64 group_parts;   // backward only
  i64 cuts;          // backward only
  i64 round_tiles;   // backward only: the most tiles that an item does in this round

  // The tensors that are read where they lie.
  Maps input, offset, mask;
  Maps grad_output;
  Maps weight;  // with outputs as its images, and taps as its pixels

  // Contiguous tensors.
  Stored bias, output;
  Stored grad_input;
  Stored grad_offset, grad_mask;  // with a first axis for the cuts
  Stored grad_weight;

  // Buffers that Python allocates, in the sizes that kernel.cpp tells it.
  void* table;
  void* grad_table;          // not initialised; conv_backward clears it in each run's first round
  void* packed_weight;       // null if the forward reads the weight as it is, or nothing needs it
  void* packed_grad_weight;  // one for each pixel part, zero at first
  void* item_states;         // backward only; see conv_deferred.h
};

INLINE bool in_pairs(const ConvJob& job) { return job.method >= kBfloat16Pairs; }

// Of one image.
INLINE i64 input_pixels(const ConvJob& job) { return job.z.length * job.y.length * job.x.length; }
INLINE i64 output_pixels(const ConvJob& job) {
  return job.z.out_length * job.y.out_length * job.x.out_length;
}

// Axes are numbered in the order of a sample's offsets: y and x, or z, y and x.
template <int Rank>
INLINE const WindowAxis& axis_of(const ConvJob& job, int axis) {
  return axis == Rank - 1 ? job.x : axis == Rank - 2 ? job.y : job.z;
}

struct GatherTap {
  i64 height, width, first_pixel;  // of its level
  i64 y, x;                        // from the window's centre; zero in attention
};

struct Band {
  Range pixels;
  Range taps;  // those of the levels that the pixels lie in
};

// Both ends are included.
struct Reach {
  int32_t lowest, highest;
};

struct GatherJob : Job {
  i64 images;           // in this run
  i64 pixels, queries;  // of one image
  i64 heads, head_channels;
  i64 taps;

  // In attention, a sample lies at
  //   position * its level's size - 0.5.
  // The aggregation is `windowed`: its queries are output pixels, and a sample lies at
  //   origin + output pixel * stride + scale * (the tap's place + position).
  i64 windowed;
  i64 out_width;
  i64 origin_y, origin_x;
  i64 stride_y, stride_x;
  i64 whole_scale;  // the scale if it is a whole number, which keeps the taps in integers; else 0
  i64 skips_nan;    // whether attention ignores a sample that is NaN or off its level
  double scale;

  // The plan.
  i64 query_parts;        // of each image
  i64 head_parts, bands;  // for gather_scatter

  const GatherTap* tap_records;
  const Band* band_records;
  Reach* reaches;  // [image][bundle]; null if there is one band

  // All tensors are contiguous, and each gradient has its tensor's shape.
  Stored value;      // [image][pixel][head][channel]
  Stored positions;  // [image][query][head][tap][x, y]
  Stored weights;    // [image][query][head][tap]
  Stored grad_output;
  Stored output;  // [image][query][head][channel]
  Stored grad_positions, grad_weights;
  void* grad_value;  // in the type of the arithmetic
};
