// Shares numbered work items among threads. Each item owns what it writes, so results do not
// depend on which thread takes it.
#pragma once

#include <pthread.h>
#include <stdlib.h>

#include "vector.h"

struct Team {
  // GOMP_parallel of the OpenMP runtime that torch has loaded: a pool of our own would compete
  // with torch's spinning threads. Null where there is none, or after a fork.
  void (*run_on_pool)(void (*)(void*), void*, unsigned, unsigned);
  i64 threads;
};

// One thread's buffers.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    while (count_) free(buffers_[--count_]);
  }

  template <class T>
  T* take(i64 length) {
    void* buffer = nullptr;
    if (count_ == kMost || posix_memalign(&buffer, 64, larger(length, 1) * sizeof(T))) {
      failed_ = true;
      return nullptr;
    }
    return static_cast<T*>(buffers_[count_++] = buffer);
  }

  bool failed() const { return failed_; }

 private:
  static constexpr int kMost = 24;
  void* buffers_[kMost];
  int count_ = 0;
  bool failed_ = false;
};

struct Range {
  i64 begin, end;
  i64 size() const { return end - begin; }
};

// One of `parts` nearly equal parts of 0..length.
INLINE Range part_of(i64 length, i64 part, i64 parts) {
  return {length * part / parts, length * (part + 1) / parts};
}

inline void run_on_new_threads(void* (*body)(void*), void* argument, i64 threads) {
  pthread_t helper;
  if (threads > 1 && pthread_create(&helper, nullptr, body, argument) == 0) {
    run_on_new_threads(body, argument, threads - 1);
    pthread_join(helper, nullptr);
  } else {
    body(argument);
  }
}

// Each thread makes a Worker(job, scratch) and calls its run(item). False if memory ran out.
template <class Worker, class Job>
bool run_items(const Job& job) {
  const i64 items = Worker::items(job);
  struct Shared {
    const Job& job;
    i64 items, next, failures;

    i64 take() { return __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED); }

    static void work(void* self) {
      Shared& shared = *static_cast<Shared*>(self);
      i64 item = shared.take();
      if (item >= shared.items) return;
      Scratch scratch;
      Worker worker(shared.job, scratch);
      if (scratch.failed()) {
        __atomic_fetch_add(&shared.failures, 1, __ATOMIC_RELAXED);
        return;
      }
      for (; item < shared.items; item = shared.take()) worker.run(item);
    }
  } shared{job, items, 0, 0};

  const Team& team = job.team;
  if (team.threads > 1 && items > 1 && team.run_on_pool) {
    team.run_on_pool(Shared::work, &shared, team.threads, 0);  // a smaller team would end threads
  } else {
    const auto body = [](void* self) -> void* { return Shared::work(self), nullptr; };
    run_on_new_threads(body, &shared, smaller(team.threads, items));
  }
  return shared.failures == 0;
}
