// What Python hands over. jobs.py has the same fields in the same order.
#pragma once

#include "threads.h"

// Pointers are to float or double. Those of absent tensors and unwanted gradients are null.
struct Job {
  Team team;
  i64 first_item;
  i64 images, channels, height, width, out_height, out_width, offset_groups;
  i64 kernel_height, kernel_width, stride_y, stride_x, pad_y, pad_x, dilation_y, dilation_x;
  i64 taps, zero_edge;
  i64 pixel_parts;                           // work items along the output pixels
  const void *input, *offset, *mask, *grad;  // contiguous, but see ConvJob's input steps
  void *output, *grad_input, *grad_offset, *grad_mask;
};

struct ConvJob : Job {
  i64 outputs, groups;
  i64 image_step, channel_step, row_step, column_step;  // of the input
  // Channels are taken `chunk` at a time. A chunk divides, or is a multiple of, both an offset
  // group and a weight group.
  i64 chunk;
  i64 tile;          // the most pixels sampled at a time; a multiple of the widest vector
  i64 output_parts;  // forward: work items along the output channels
  i64 tail;          // forward: so many pixels past the last whole vector get dot products
  // Backward: work items along the channels are `group_parts` runs of whole offset groups, each
  // cut into `cuts`. Each cut has its own copy of grad_offset and grad_mask, and each pixel part
  // its own grad_table and packed_grad_weight.
  i64 group_parts, cuts;
  const void *weight, *bias;
  void *table, *grad_table, *packed_weight, *packed_grad_weight, *grad_weight;
};

struct AggregateJob : Job {
  i64 plane_parts;  // work items along the images and groups
  i64 remove_center;
  double offset_scale;
};
