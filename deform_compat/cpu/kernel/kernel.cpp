// The entry points. Each step returns what run_items does.
#include "conv_backward.h"
#include "conv_forward.h"
#include "conv_weight.h"
#include "gather.h"

#define STEP(name, JobType, Worker)                                                        \
  EXPORT i64 name##_float32(const JobType* job) { return run_items<Worker<float>>(*job); } \
  EXPORT i64 name##_float64(const JobType* job) { return run_items<Worker<double>>(*job); }

#define QUERY(name, function)                                                     \
  EXPORT i64 name##_float32(const ConvJob* job) { return function<float>(*job); } \
  EXPORT i64 name##_float64(const ConvJob* job) { return function<double>(*job); }

STEP(pack_table, ConvJob, PackTable)
STEP(unpack_table, ConvJob, UnpackTable)
STEP(pack_forward_weight, ConvJob, PackForwardWeight)
STEP(pack_backward_weight, ConvJob, PackBackwardWeight)
STEP(unpack_weight, ConvJob, UnpackWeight)
STEP(conv_forward, ConvJob, ConvForward)
STEP(conv_backward, ConvJob, ConvBackward)
STEP(add_deferred, ConvJob, AddDeferred)
STEP(gather_sums, GatherJob, GatherSums)
STEP(gather_dots, GatherJob, GatherDots)
STEP(gather_scatter, GatherJob, GatherScatter)

template <class Worker>
bool run_to_the_end(ConvJob job) {
  while ((job.first_item = run_items<Worker>(job)) > 0) continue;
  return job.first_item == kDone;
}

// A short forward in one call, since Python would take longer over the steps than they do.
EXPORT i64 short_forward(const ConvJob* plan, void* pool, void* output, void* input, void* offset,
                         void* weight, void* bias, void* mask) {
  ConvJob job = *plan;
  job.team.run_on_pool = pool, job.output.data = output, job.input.data = input;
  job.offset.data = offset, job.weight.data = weight, job.bias.data = bias, job.mask.data = mask;
  Scratch scratch;
  job.table = scratch.take<char>(table_bytes<float>(job));
  return !scratch.failed() && run_to_the_end<PackTable<float>>(job) &&
         run_to_the_end<ConvForward<float>>(job);
}

// The buffers that Python allocates, in bytes.
QUERY(table_bytes, table_bytes)
QUERY(forward_weight_bytes, forward_weight_bytes)
QUERY(backward_weight_bytes, backward_weight_bytes)
QUERY(deferred_bytes, deferred_bytes)
EXPORT i64 reach_bytes(const GatherJob* job) {
  return 2 * sizeof(int32_t) * job->images * divide_up(job->queries, kQueriesInBlock);
}

QUERY(start_rounds, start_rounds)
QUERY(share_cells, share_cells)
QUERY(tiles_in_next_round, tiles_in_next_round)

EXPORT i64 bfloat16_method() {
  return can_use_amx() ? kPairsOnAmx : has_quick_pairs() ? kBfloat16Pairs : kColumns;
}
EXPORT int vector_bytes() { return VECTOR_BYTES; }
EXPORT int job_bytes() { return sizeof(ConvJob) + sizeof(GatherJob); }
