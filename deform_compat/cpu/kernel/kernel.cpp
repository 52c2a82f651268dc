// The entry points. Each returns 0 if a thread could not get its buffers.
#include "aggregate.h"
#include "conv_backward.h"
#include "conv_forward.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

#define FOR_BOTH_TYPES(name, JobType, Worker, ...)                                    \
  EXPORT int name##_float32(const JobType* job) {                                     \
    return run_items<Worker<float, ##__VA_ARGS__>>(*job, Worker<float, ##__VA_ARGS__>::items(*job));   \
  }                                                                                   \
  EXPORT int name##_float64(const JobType* job) {                                     \
    return run_items<Worker<double, ##__VA_ARGS__>>(*job, Worker<double, ##__VA_ARGS__>::items(*job)); \
  }

FOR_BOTH_TYPES(pack_table, ConvJob, PackTable)
FOR_BOTH_TYPES(unpack_table, ConvJob, UnpackTable)
FOR_BOTH_TYPES(pack_weight, ConvJob, WeightWorker, true)
FOR_BOTH_TYPES(unpack_weight, ConvJob, WeightWorker, false)
FOR_BOTH_TYPES(conv_forward, ConvJob, ConvForward)
FOR_BOTH_TYPES(conv_backward, ConvJob, ConvBackward)
FOR_BOTH_TYPES(aggregate_forward, AggregateJob, Aggregate, false)
FOR_BOTH_TYPES(aggregate_backward, AggregateJob, Aggregate, true)

EXPORT int vector_bytes() { return VECTOR_BYTES; }
EXPORT int job_bytes() { return sizeof(ConvJob) + sizeof(AggregateJob); }
