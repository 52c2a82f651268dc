// What Python hands over. jobs.py has the same fields in the same order.
#pragma once

#include "storage.h"
#include "threads.h"

// The data of absent tensors and unwanted gradients is null.
struct Job {
  Team team;
  i64 first_item;
};

// [image][channel][pixel], with its distances in values. One of the last two is 1.
struct Maps : Stored {
  i64 image_step, channel_step, pixel_step;
};

struct ConvJob : Job {
  i64 images, channels, height, width, out_height, out_width, outputs, groups, offset_groups;
  i64 kernel_height, kernel_width, stride_y, stride_x, pad_y, pad_x, dilation_y, dilation_x;
  i64 taps, zero_edge;
  i64 copies;  // 2 if the offsets have twice the weight's taps, whose second half repeats the first
  // Channels are taken `chunk` at a time. A chunk divides, or is a multiple of, both an offset
  // group and a weight group.
  i64 chunk;
  i64 tile;          // the most pixels sampled at a time; a multiple of the widest vector
  i64 pixel_parts;   // work items along the output pixels
  i64 output_parts;  // forward: work items along the output channels
  i64 tail;          // forward: so many pixels past the last whole vector get dot products
  i64 method;        // a Method; the backward knows kColumns and kBfloat16Pairs
  // Backward: work items along the channels are `group_parts` runs of whole offset groups, each
  // cut into `cuts`. Each cut has its own copy of grad_offset and grad_mask, and each pixel part
  // its own packed_grad_weight.
  i64 group_parts, cuts;
  i64 tiles_at_once;  // backward: the most that an item does in one round
  Maps input, offset, mask, grad;
  Maps weight;  // as [output][channel][tap]
  Stored bias, output, grad_input, grad_offset, grad_mask, grad_weight;  // contiguous
  void *table, *grad_table, *packed_weight, *packed_grad_weight, *deferred;
};

enum Method : i64 { kColumns, kDepthwise, kBfloat16Pairs, kPairsOnAmx };
INLINE bool in_pairs(const ConvJob& job) { return job.method >= kBfloat16Pairs; }

// The aggregation and attention. All tensors are contiguous:
//   value [image][pixel][head][depth], positions [image][query][head][tap][x, y],
//   weights [image][query][head][tap], output [image][query][head][depth].
struct GatherJob : Job {
  i64 images, pixels, queries, heads, depth, taps;
  // In an aggregation the queries are pixels, and a position is
  //   origin + pixel * stride + scale * (the tap's + the given one).
  // In attention it is the given one times its level's size, less a half.
  i64 windowed, out_width, origin_y, origin_x, stride_y, stride_x;
  i64 whole_scale;  // the scale if it is a whole number, which keeps the taps in integers; else 0
  i64 skips_nan;    // in attention, a sample that is NaN or off its level counts for nothing
  double scale;
  i64 query_parts;        // work items along each image's queries
  i64 head_parts, bands;  // for the value's gradient: work items along its heads and its pixels
  const i64* tap_table;   // for each tap: its map's height, width and first pixel, and its y and x
  const i64* band_table;  // for each band: its pixels, and the taps that can reach them
  int32_t* reach;         // with several bands: the pixels that each block of queries touches
  Stored value, positions, weights, grad, output, grad_positions, grad_weights;
  void* grad_value;  // in the type of the arithmetic
};
