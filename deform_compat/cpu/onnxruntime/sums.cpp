// The kernel's gather_sums for one instruction set. The compiler gets SUMS as the function's name.
#include "sums.h"

// These are all the system's headers that the kernel includes. They must come before the namespace.
#include <stdlib.h>
#include <string.h>

#include <type_traits>
#include <utility>
#ifdef __AVX2__
#include <immintrin.h>
#endif
#ifdef _WIN32
#include <malloc.h>
#include <process.h>
#else
#include <pthread.h>
#include <time.h>
#endif
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

// Without this namespace the linker would keep one copy of each inline function, and a processor
// might be given a copy whose instructions it lacks.
namespace {
#include "../kernel/gather_sums.h"
}  // namespace

ort::Status* SUMS(const ort::Api& api, const ort::KernelContext* context, const void* given_job) {
  using Worker = GatherSums<float>;
  using Queue = ItemQueue<Worker, GatherJob>;
  GatherJob job;
  memcpy(&job, given_job, sizeof job);  // The caller's GatherJob is outside the namespace.

  // The runtime does not say how many threads it has. So there is a task for each item, and a
  // thread's first task takes items until none is left.
  Queue queue{job, Worker::items(job), /*next_item=*/0, /*deadline=*/INT64_MAX, /*failures=*/0};
  void (*const task)(void*, size_t) = [](void* queue, size_t) { Queue::work(queue); };
  ort::Status* error = api.KernelContext_ParallelFor(context, task, queue.items, 0, &queue);
  if (error || queue.failures == 0) return error;
  return api.CreateStatus(ort::kFail, "deform_compat: the CPU kernel ran out of memory");
}
