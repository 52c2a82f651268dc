// The entry points. Each returns what run_items does.
#include "aggregate.h"
#include "conv_backward.h"
#include "conv_forward.h"

#define FOR_BOTH_TYPES(name, JobType, Worker)                                              \
  EXPORT i64 name##_float32(const JobType* job) { return run_items<Worker<float>>(*job); } \
  EXPORT i64 name##_float64(const JobType* job) { return run_items<Worker<double>>(*job); }

template <class T>
using PackWeight = WeightWorker<T, true>;
template <class T>
using UnpackWeight = WeightWorker<T, false>;
template <class T>
using AggregateForward = Aggregate<T, false>;
template <class T>
using AggregateBackward = Aggregate<T, true>;

FOR_BOTH_TYPES(pack_table, ConvJob, PackTable)
FOR_BOTH_TYPES(unpack_table, ConvJob, UnpackTable)
FOR_BOTH_TYPES(pack_weight, ConvJob, PackWeight)
FOR_BOTH_TYPES(unpack_weight, ConvJob, UnpackWeight)
FOR_BOTH_TYPES(conv_forward, ConvJob, ConvForward)
FOR_BOTH_TYPES(conv_backward, ConvJob, ConvBackward)
FOR_BOTH_TYPES(aggregate_forward, AggregateJob, AggregateForward)
FOR_BOTH_TYPES(aggregate_backward, AggregateJob, AggregateBackward)

EXPORT int vector_bytes() { return VECTOR_BYTES; }
EXPORT int job_bytes() { return sizeof(ConvJob) + sizeof(AggregateJob); }
