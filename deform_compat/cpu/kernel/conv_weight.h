// The stages that pack the convolution's weight, and unpack its gradient. README.h defines the
// words. Packing puts the weight into the order of the columns that it multiplies:
//
//   forward, kColumns    [output][channel][tap], which a contiguous weight of type T is already
//   forward, in pairs    [output][pair of channels][tap][2], in bfloat16
//   forward, kDepthwise  [block][tap][lane]
//   backward             [chunk][output][block][tap][lane], and the same for the gradient
//
// In the backward, a chunk has a row for each output that reads it. If it holds several groups, an
// output's row is zero at the other groups' channels:
//
//                          group 0's channels   group 1's channels
//     group 0's outputs  |      weights       |       zeros        |
//     group 1's outputs  |       zeros        |      weights       |
#pragma once

#include "amx.h"
#include "conv_layout.h"

// Zero means that the forward reads the weight as it is.
template <class T>
i64 forward_weight_bytes(const ConvJob& job) {
  const ConvLayout<T> layout(job);
  if (job.method == kDepthwise) return layout.blocks * job.taps * layout.block_lanes * sizeof(T);
  const i64 rows = job.outputs + (job.method == kPairsOnAmx ? kAmxSide : 0);
  const i64 values = rows * layout.group_channels * job.taps;
  if (in_pairs(job)) return values * sizeof(Bfloat16);
  const bool is_packed_already = job.weight.type == kArithmeticType && job.weight.pixel_step == 1;
  return is_packed_already ? 0 : values * sizeof(T);
}

template <class T>
i64 backward_weight_bytes(const ConvJob& job) {
  return ConvLayout<T>(job).packed_weight_size() * sizeof(T);
}

// Reads one output's weights as [channel][tap], from any dtype and from channels last too.
template <class T>
void read_weights(const ConvJob& job, i64 output, T* to, T* spare) {
  const Maps& weight = job.weight;
  const i64 channels = job.channels / job.groups;
  const i64 taps = job.taps;
  const bool is_in_order = weight.pixel_step == 1;
  weight.read_values(is_in_order ? to : spare, output * weight.image_step, channels * taps);
  if (is_in_order) return;
  for (i64 tap = 0; tap < taps; ++tap) {
    for (i64 channel = 0; channel < channels; ++channel) {
      to[channel * taps + tap] = spare[tap * channels + channel];
    }
  }
}

// One output's row in one chunk of the backward's packed weight.
struct PackedRow {
  i64 start;           // in the packed weight
  i64 channels;        // how many of the chunk's channels the output reads
  i64 first_in_group;  // the first of them, counted within the output's group
  i64 first_in_chunk;  // the same channel, counted within the chunk
};

// An item is a few consecutive outputs.
template <class T>
class WeightWorker {
 public:
  WeightWorker(const ConvJob& job, Scratch& scratch)
      : job_(job),
        layout_(job),
        output_size_(layout_.group_channels * job.taps),
        unpacked_(scratch.take<T>(output_size_)),
        spare_(scratch.take<T>(output_size_)) {}
  static i64 items(const ConvJob& job) { return divide_up(job.outputs, kOutputsInItem); }

 protected:
  static constexpr i64 kOutputsInItem = 16;  // This is even, so a pair of outputs has one item.

  Range outputs_of(i64 item) const {
    return {item * kOutputsInItem, smaller((item + 1) * kOutputsInItem, job_.outputs)};
  }

  // Calls body(PackedRow) for each chunk that an output reads.
  template <class Body>
  INLINE void for_each_packed_row(i64 output, Body body) const {
    const i64 group = output / layout_.group_outputs;
    const i64 channels = smaller(job_.chunk_channels, layout_.group_channels);
    for (i64 in_group = 0; in_group < layout_.group_channels; in_group += channels) {
      const i64 channel = group * layout_.group_channels + in_group;
      const i64 chunk = channel / job_.chunk_channels;
      const i64 output_in_chunk = output - layout_.first_group_of(chunk) * layout_.group_outputs;
      PackedRow row;
      row.start = (chunk * layout_.chunk_outputs + output_in_chunk) * layout_.chunk_width;
      row.channels = channels;
      row.first_in_group = in_group;
      row.first_in_chunk = channel % job_.chunk_channels;
      body(row);
    }
  }

  // Where a chunk's channel has its first tap in [block][tap][lane]. Its other taps follow
  // block_lanes apart. The divisions have 32 bits, which is quicker.
  i64 place_in_row(i64 channel_in_chunk) const {
    const uint32_t span_channels = layout_.span_channels;
    const uint32_t lanes = layout_.block_lanes;
    const uint32_t span = uint32_t(channel_in_chunk) / span_channels;
    const uint32_t in_span = uint32_t(channel_in_chunk) % span_channels;
    const i64 block = span * layout_.span_blocks + in_span / lanes;
    return block * job_.taps * lanes + in_span % lanes;
  }

  const ConvJob& job_;
  const ConvLayout<T> layout_;
  const i64 output_size_;  // the weights of one output
  T* const unpacked_;      // one output's [channel][tap]
  T* const spare_;         // for read_weights
};

template <class T>
class PackForwardWeight : public WeightWorker<T> {
 public:
  using WeightWorker<T>::WeightWorker;

  void run(i64 item) const {
    const Range outputs = this->outputs_of(item);
    for (i64 output = outputs.begin; output < outputs.end; ++output) {
      // The order for kColumns is the one that read_weights gives.
      T* to = job_.method == kColumns ? packed() + output * output_size_ : unpacked_;
      read_weights(job_, output, to, this->spare_);
      if (job_.method == kDepthwise) {
        pack_depthwise(output);
      } else if (in_pairs(job_)) {
        pack_pairs(output);
      }
    }
  }

 private:
  using WeightWorker<T>::job_;
  using WeightWorker<T>::layout_;
  using WeightWorker<T>::output_size_;
  using WeightWorker<T>::unpacked_;

  T* packed() const { return static_cast<T*>(job_.packed_weight); }

  // Each output reads the channel of its own number. Python has cleared the empty lanes.
  INLINE void pack_depthwise(i64 channel) const {
    const i64 taps = job_.taps;
    const i64 lanes = layout_.block_lanes;
    const i64 chunk = channel / job_.chunk_channels;
    T* to = packed() + chunk * layout_.chunk_blocks * taps * lanes +
            this->place_in_row(channel % job_.chunk_channels);
    for (i64 tap = 0; tap < taps; ++tap) to[tap * lanes] = unpacked_[tap];
  }

  // The weight came from bfloat16, so the lower half of each float's bits is zero.
  INLINE void pack_pairs(i64 output) const {
    const i64 taps = job_.taps;
    const i64 size = output_size_;
    const T* weights = unpacked_;
    const auto bits = [=](i64 at) { return bits_as<uint32_t>(float(weights[at])); };
    uint32_t* to = static_cast<uint32_t*>(job_.packed_weight) + output * size / 2;
    for (i64 pair_start = 0; pair_start < size; pair_start += 2 * taps) {
      for (i64 at = pair_start; at < pair_start + taps; ++at) {
        *to++ = bits(at) >> 16 | bits(at + taps);
      }
    }
  }
};

template <class T>
class PackBackwardWeight : public WeightWorker<T> {
 public:
  using WeightWorker<T>::WeightWorker;

  void run(i64 item) const {
    const i64 taps = job_.taps;
    const i64 width = layout_.chunk_width;
    const i64 lanes = layout_.block_lanes;
    const Range outputs = this->outputs_of(item);
    for (i64 output = outputs.begin; output < outputs.end; ++output) {
      read_weights(job_, output, unpacked_, this->spare_);
      this->for_each_packed_row(output, [&](PackedRow row) {
        T* packed = static_cast<T*>(job_.packed_weight) + row.start;
        memset(packed, 0, width * sizeof(T));
        for (i64 channel = 0; channel < row.channels; ++channel) {
          const T* from = unpacked_ + (row.first_in_group + channel) * taps;
          T* to = packed + this->place_in_row(row.first_in_chunk + channel);
          for (i64 tap = 0; tap < taps; ++tap) to[tap * lanes] = from[tap];
        }
        // The pairs of two outputs take the place of the first one's row.
        if (in_pairs(job_) && output % 2 == 1) {
          T* row_before = packed - width;
          pair_rows(row_before, row_before, width, /*rows=*/2, width);
        }
      });
    }
  }

 private:
  using WeightWorker<T>::job_;
  using WeightWorker<T>::layout_;
  using WeightWorker<T>::unpacked_;
};

// Adds up the pixel parts' packed gradients, and writes the sum to grad_weight.
template <class T>
class UnpackWeight : public WeightWorker<T> {
 public:
  using WeightWorker<T>::WeightWorker;

  void run(i64 item) const {
    const i64 taps = job_.taps;
    const i64 lanes = layout_.block_lanes;
    const Range outputs = this->outputs_of(item);
    for (i64 output = outputs.begin; output < outputs.end; ++output) {
      this->for_each_packed_row(output, [&](PackedRow row) {
        T* packed = static_cast<T*>(job_.packed_grad_weight) + row.start;
        add_other_pixel_parts(packed);
        for (i64 channel = 0; channel < row.channels; ++channel) {
          const T* from = packed + this->place_in_row(row.first_in_chunk + channel);
          T* to = unpacked_ + (row.first_in_group + channel) * taps;
          for (i64 tap = 0; tap < taps; ++tap) to[tap] = from[tap * lanes];
        }
      });
      job_.grad_weight.write_values(output * output_size_, unpacked_, output_size_);
    }
  }

 private:
  using WeightWorker<T>::job_;
  using WeightWorker<T>::layout_;
  using WeightWorker<T>::output_size_;
  using WeightWorker<T>::unpacked_;

  INLINE void add_other_pixel_parts(T* row_of_first_part) const {
    const i64 width = layout_.chunk_width;
    for (i64 part = 1; part < job_.pixel_parts; ++part) {
      const T* other = row_of_first_part + part * layout_.packed_weight_size();
      for (i64 at = 0; at < width; ++at) row_of_first_part[at] += other[at];
    }
  }
};
