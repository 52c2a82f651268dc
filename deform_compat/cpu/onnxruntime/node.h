// Reads a node's attributes and tensors. A file may hold anything, so nothing in it is trusted.
#pragma once

#include <initializer_list>

#include "../kernel/job.h"
#include "api.h"
#include "sums.h"

// These are the limits of core/arguments.py and ../library.py.
constexpr i64 kMostSize = 1 << 29;
constexpr i64 kMostStep = INT32_MAX;
constexpr i64 kMostTaps = 1 << 16;
constexpr i64 kMostPixels = (1 << 30) - 1;
constexpr i64 kMostChannels = (1 << 28) - 1;

// Keeps the first error of several steps, so that the caller need not check after each one.
class Checks {
 public:
  explicit Checks(const ort::Api& api) : api_(api) {}

  ort::Status* error() const { return error_; }

  // Gives whether all has gone well so far.
  bool require(bool holds, const char* message) {
    if (!holds && !error_) error_ = api_.CreateStatus(ort::kInvalidArgument, message);
    return !error_;
  }

  template <class T>
  T* take(Scratch& scratch, i64 length) {
    T* buffer = error_ ? nullptr : scratch.take<T>(length);
    require(buffer, "deform_compat: the CPU kernel ran out of memory");
    return buffer;
  }

 protected:
  const ort::Api& api_;
  ort::Status* error_ = nullptr;
};

// After an error, each value that it gives is the least one allowed.
class Attributes : public Checks {
 public:
  Attributes(const ort::Api& api, const ort::KernelInfo* info) : Checks(api), info_(info) {}

  i64 integer(const char* name, i64 least, i64 most) {
    i64 value = least;
    if (!error_) error_ = api_.KernelInfoGetAttribute_int64(info_, name, &value);
    return within(value, least, most);
  }

  float real(const char* name) {
    float value = 0;
    if (!error_) error_ = api_.KernelInfoGetAttribute_float(info_, name, &value);
    return require(__builtin_isfinite(value), kOutOfRange) ? value : 0;
  }

  i64 length_of(const char* name) {
    size_t length = 0;
    if (!error_) error_ = api_.KernelInfoGetAttributeArray_int64(info_, name, nullptr, &length);
    return length;
  }

  void integers(const char* name, i64* values, i64 length, i64 least, i64 most) {
    require(length_of(name) == length, "deform_compat: a node's attribute has the wrong length");
    size_t room = length;
    if (!error_) error_ = api_.KernelInfoGetAttributeArray_int64(info_, name, values, &room);
    for (i64 at = 0; at < length; ++at)
      values[at] = within(error_ ? least : values[at], least, most);
  }

  i64 within(i64 value, i64 least, i64 most) {
    return require(least <= value && value <= most, kOutOfRange) ? value : least;
  }

 private:
  static constexpr const char* kOutOfRange = "deform_compat: a node's attribute is out of range";
  const ort::KernelInfo* info_;
};

struct Tensor {
  static constexpr size_t kMostAxes = 5;
  void* data;
  ort::ElementType type;
  size_t rank;
  i64 shape[kMostAxes];

  bool has_shape(std::initializer_list<i64> expected) const {
    return rank == expected.size() && memcmp(shape, expected.begin(), rank * sizeof(i64)) == 0;
  }
};

// One run of a node.
class Run : public Checks {
 public:
  Run(const ort::Api& api, ort::KernelContext* context, Sums* sums)
      : Checks(api), context_(context), sums_(sums) {}

  Tensor input(size_t index) {
    Tensor tensor{};
    ort::Value* value = nullptr;
    ort::TensorInfo* info = nullptr;
    if (!error_) error_ = api_.KernelContext_GetInput(context_, index, &value);
    require(value, "deform_compat: a node lacks an input");
    if (!error_) error_ = api_.GetTensorTypeAndShape(value, &info);
    if (!error_) error_ = api_.GetTensorElementType(info, &tensor.type);
    if (!error_) error_ = api_.GetDimensionsCount(info, &tensor.rank);
    require(tensor.rank <= Tensor::kMostAxes, "deform_compat: a node's input has too many axes");
    if (!error_) error_ = api_.GetDimensions(info, tensor.shape, tensor.rank);
    if (!error_) error_ = api_.GetTensorMutableData(value, &tensor.data);
    if (info) api_.ReleaseTensorTypeAndShapeInfo(info);
    return tensor;
  }

  Stored floats(const Tensor& tensor) {
    if (tensor.type == ort::kHalf) return {tensor.data, kFloat16};
    if (tensor.type == ort::kBfloat) return {tensor.data, kBfloat16};
    require(tensor.type == ort::kFloat,
            "deform_compat: a node's input is not float32, float16 or bfloat16");
    return {tensor.data, kArithmeticType};
  }

  // Makes the output, and fills it. The job needs all but its output and its plan.
  void compute(GatherJob job, std::initializer_list<i64> output_shape) {
    require(job.pixels <= kMostPixels, "deform_compat: one image has 2**30 pixels or more");
    ort::Value* output = nullptr;
    if (error_) return;
    error_ = api_.KernelContext_GetOutput(context_, 0, output_shape.begin(), output_shape.size(),
                                          &output);
    if (error_ || job.images == 0 || job.queries == 0 || job.head_channels == 0) return;
    error_ = api_.GetTensorMutableData(output, &job.output.data);
    job.output.type = job.value.type;
    job.query_parts = query_parts(job);
    if (!error_) error_ = sums_(api_, context_, &job);
  }

 private:
  // There are enough items for a large machine, unless they would be too small to wake a thread
  // for.
  static i64 query_parts(const GatherJob& job) {
    constexpr i64 kEnoughItems = 128;
    constexpr i64 kLeastMultiplications = 1 << 17;
    const i64 of_one_query = 4 * job.heads * job.head_channels * job.taps;
    const i64 least_queries = larger(kLeastMultiplications / of_one_query, 16);
    return smaller(divide_up(kEnoughItems, job.images), divide_up(job.queries, least_queries));
  }

  ort::KernelContext* context_;
  Sums* sums_;
};
