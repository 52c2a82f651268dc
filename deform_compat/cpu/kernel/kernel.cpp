// The functions that ../library.py calls. Read README.h first.
#include "conv_backward.h"
#include "conv_forward.h"
#include "conv_table.h"
#include "conv_weight.h"
#include "gather_dots.h"
#include "gather_scatter.h"
#include "gather_sums.h"

// The stages, which run on the job's threads. Each gives the result of run_stage.

#define STAGE(name, JobType, Worker)                                                       \
  EXPORT i64 name##_float32(const JobType* job) { return run_stage<Worker<float>>(*job); } \
  EXPORT i64 name##_float64(const JobType* job) { return run_stage<Worker<double>>(*job); }

// These are compiled for images and for volumes.
template <template <class, int> class Worker, class T>
i64 run_stage_of_rank(const ConvJob& job) {
  return job.rank == 3 ? run_stage<Worker<T, 3>>(job) : run_stage<Worker<T, 2>>(job);
}

#define STAGE_OF_RANK(name, Worker)                                                                \
  EXPORT i64 name##_float32(const ConvJob* job) { return run_stage_of_rank<Worker, float>(*job); } \
  EXPORT i64 name##_float64(const ConvJob* job) { return run_stage_of_rank<Worker, double>(*job); }

STAGE(pack_table, ConvJob, PackTable)
STAGE(unpack_table, ConvJob, UnpackTable)
STAGE(pack_forward_weight, ConvJob, PackForwardWeight)
STAGE(pack_backward_weight, ConvJob, PackBackwardWeight)
STAGE(unpack_weight, ConvJob, UnpackWeight)
STAGE_OF_RANK(conv_forward, ConvForward)
STAGE_OF_RANK(conv_backward, ConvBackward)
STAGE_OF_RANK(add_deferred, AddDeferred)
STAGE(gather_sums, GatherJob, GatherSums)
STAGE(gather_dots, GatherJob, GatherDots)
STAGE(gather_scatter, GatherJob, GatherScatter)

// Quick functions, which run on the caller's thread.

#define QUICK(Result, name)                                                      \
  EXPORT Result name##_float32(const ConvJob* job) { return name<float>(*job); } \
  EXPORT Result name##_float64(const ConvJob* job) { return name<double>(*job); }

// The sizes of the buffers that Python allocates.
QUICK(i64, table_bytes)
QUICK(i64, forward_weight_bytes)
QUICK(i64, backward_weight_bytes)
QUICK(i64, item_states_bytes)
EXPORT i64 reaches_bytes(const GatherJob* job) {
  return sizeof(Reach) * job->images * bundles_per_image(*job);
}

// What happens between the rounds of the convolution's backward.
QUICK(void, start_rounds)
QUICK(void, assign_owners)
QUICK(i64, tiles_in_next_round)

// Facts of this build and this processor.
EXPORT i64 source_digest() { return SOURCE_DIGEST; }  // The compiler gets this from ../builds.py.
EXPORT int vector_bytes() { return VECTOR_BYTES; }
EXPORT int job_bytes() { return sizeof(ConvJob) + sizeof(GatherJob); }
EXPORT i64 bfloat16_method() {
  if (can_use_amx()) return kPairsOnAmx;
  return has_quick_pairs() ? kBfloat16Pairs : kColumns;
}

// The result is false if memory ran out.
inline bool run_without_pause(i64 (*stage)(const ConvJob*), ConvJob job) {
  do {
    job.first_item = stage(&job);
  } while (job.first_item > 0);
  return job.first_item == kDone;
}

// A whole float32 forward in one call, for layers so small that Python would take longer to start
// the stages than they take to run. `planned` is a job with stale pointers. The result is 0 if
// memory ran out.
EXPORT i64 short_forward(const ConvJob* planned, void* pool_entry, void* output, void* input,
                         void* offset, void* weight, void* bias, void* mask) {
  ConvJob job = *planned;
  job.team.pool_entry = pool_entry;
  job.output.data = output;
  job.input.data = input;
  job.offset.data = offset;
  job.weight.data = weight;
  job.bias.data = bias;
  job.mask.data = mask;
  Scratch scratch;
  job.table = scratch.take<char>(table_bytes<float>(job));
  return !scratch.failed() && run_without_pause(pack_table_float32, job) &&
         run_without_pause(conv_forward_float32, job);
}
