// The convolution's weight, in the orders in which the products want it.
#pragma once

#include "conv_layout.h"

// One output's weights as [channel][tap], from any dtype and either layout.
template <class T>
void read_weights(const ConvJob& job, i64 output, T* to, T* spare) {
  const Maps& weight = job.weight;
  const i64 channels = job.channels / job.groups, taps = job.taps;
  const bool in_order = weight.pixel_step == 1;
  weight.read_run(in_order ? to : spare, output * weight.image_step, channels * taps);
  if (in_order) return;
  for (i64 k = 0; k < taps; ++k) {
    for (i64 c = 0; c < channels; ++c) to[c * taps + k] = spare[k * channels + c];
  }
}

// Work items are runs of outputs.
template <class T>
class WeightWorker {
 public:
  WeightWorker(const ConvJob& job, Scratch& scratch)
      : job_(job),
        layout_(job),
        length_(layout_.group_channels * job.taps),
        row_(scratch.take<T>(length_)),
        spare_(scratch.take<T>(length_)) {}
  static i64 items(const ConvJob& job) { return divide_up(job.outputs, kOutputsAtOnce); }

 protected:
  static constexpr i64 kOutputsAtOnce = 16;

  Range outputs_of(i64 item) const {
    return {item * kOutputsAtOnce, smaller((item + 1) * kOutputsAtOnce, job_.outputs)};
  }

  // For the backward: calls body(row of packed weights, its first channel in the weight group,
  // that channel in the chunk, their count) for each chunk that an output reads.
  template <class Body>
  INLINE void for_each_chunk(i64 output, Body body) const {
    const i64 group = output / layout_.group_outputs;
    const i64 count = smaller(job_.chunk, layout_.group_channels);
    for (i64 c = 0; c < layout_.group_channels; c += count) {
      const i64 channel = group * layout_.group_channels + c, chunk = channel / job_.chunk;
      const i64 row = output - layout_.first_group(chunk) * layout_.group_outputs;
      body((chunk * layout_.chunk_outputs + row) * layout_.chunk_width, c, channel % job_.chunk,
           count);
    }
  }

  // Of a chunk's channel in such a row.
  i64 place(i64 channel) const {
    const uint32_t span = layout_.span, within = uint32_t(channel) % span, n = layout_.block_lanes;
    const i64 block = uint32_t(channel) / span * layout_.span_blocks + within / n;
    return block * job_.taps * n + within % n;
  }

  const ConvJob& job_;
  const ConvLayout<T> layout_;
  const i64 length_;
  T *const row_, *const spare_;
};

// As the forward's method wants it: [output][channel][tap], [output][pair][tap][2] in bfloat16, or
// for a depthwise layer [block][tap][lane].
template <class T>
struct PackForwardWeight : WeightWorker<T> {
  using WeightWorker<T>::WeightWorker;

  void run(i64 item) const {
    const ConvJob& job = this->job_;
    const i64 taps = job.taps, length = this->length_, n = this->layout_.block_lanes;
    const Range outputs = this->outputs_of(item);
    T *const packed = static_cast<T*>(job.packed_weight), *const row = this->row_;
    for (i64 o = outputs.begin; o < outputs.end; ++o) {
      read_weights(job, o, job.method == kColumns ? packed + o * length : row, this->spare_);
      if (job.method == kDepthwise) {
        const i64 first = o / job.chunk * this->layout_.chunk_blocks * taps * n;
        T* to = packed + first + this->place(o % job.chunk);
        for (i64 k = 0; k < taps; ++k) to[k * n] = row[k];
      } else if (in_pairs(job)) {
        uint32_t* pairs = static_cast<uint32_t*>(job.packed_weight) + o * length / 2;
        const auto bits = [=](i64 at) { return bits_as<uint32_t>(float(row[at])); };
        for (i64 at = 0; at < length; at += 2 * taps) {
          for (i64 k = at; k < at + taps; ++k) *pairs++ = bits(k) >> 16 | bits(k + taps);
        }
      }
    }
  }
};

// A chunk of several weight groups is block-diagonal, filled with zeros. Pairs of outputs take the
// place of the first of the two.
template <class T>
struct PackBackwardWeight : WeightWorker<T> {
  using WeightWorker<T>::WeightWorker;

  void run(i64 item) const {
    const i64 taps = this->job_.taps, width = this->layout_.chunk_width;
    const i64 n = this->layout_.block_lanes;
    const Range outputs = this->outputs_of(item);
    for (i64 o = outputs.begin; o < outputs.end; ++o) {
      read_weights(this->job_, o, this->row_, this->spare_);
      this->for_each_chunk(o, [&](i64 row, i64 first, i64 in_chunk, i64 count) {
        T* packed = static_cast<T*>(this->job_.packed_weight) + row;
        memset(packed, 0, width * sizeof(T));
        for (i64 c = 0; c < count; ++c) {
          T* to = packed + this->place(in_chunk + c);
          for (i64 k = 0; k < taps; ++k) to[k * n] = this->row_[(first + c) * taps + k];
        }
        if (in_pairs(this->job_) && o % 2)
          pair_rows(packed - width, packed - width, width, 2, width);
      });
    }
  }
};

// Sums the pixel parts' copies of packed_grad_weight into grad_weight.
template <class T>
struct UnpackWeight : WeightWorker<T> {
  using WeightWorker<T>::WeightWorker;

  void run(i64 item) const {
    const ConvJob& job = this->job_;
    const i64 taps = job.taps, width = this->layout_.chunk_width, n = this->layout_.block_lanes;
    const Range outputs = this->outputs_of(item);
    for (i64 o = outputs.begin; o < outputs.end; ++o) {
      this->for_each_chunk(o, [&](i64 row, i64 first, i64 in_chunk, i64 count) {
        T* packed = static_cast<T*>(job.packed_grad_weight) + row;
        for (i64 part = 1; part < job.pixel_parts; ++part) {
          const T* other = packed + part * this->layout_.packed_size();
          for (i64 i = 0; i < width; ++i) packed[i] += other[i];
        }
        for (i64 c = 0; c < count; ++c) {
          const T* from = packed + this->place(in_chunk + c);
          for (i64 k = 0; k < taps; ++k) this->row_[(first + c) * taps + k] = from[k * n];
        }
      });
      job.grad_weight.write_run(o * this->length_, this->row_, this->length_);
    }
  }
};
