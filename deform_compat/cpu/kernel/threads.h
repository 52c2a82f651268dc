// Shares numbered work items among threads. Each item owns what it writes, so results do not
// depend on which thread takes it.
#pragma once

#include "system.h"

// One thread's buffers.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    while (count_) release(buffers_[--count_]);
  }

  template <class T>
  T* take(i64 length) {
    void* buffer = count_ == kMost ? nullptr : allocate(larger(length, 1) * sizeof(T));
    if (!buffer) {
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

constexpr i64 kOutOfMemory = -1, kDone = 0;
constexpr i64 kMillisecondsAtOnce = 250;  // Python sees Ctrl-C only between two calls

// Each thread makes a Worker(job, scratch) and calls its run(item), from the job's first_item on.
// Gives one of the codes above, or else the item to go on from.
template <class Worker, class Job>
i64 run_items(const Job& job) {
  struct Shared {
    const Job& job;
    i64 items, next, deadline, failures;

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
      do {
        worker.run(item);
      } while (milliseconds_now() < shared.deadline && (item = shared.take()) < shared.items);
    }
  } shared{job, Worker::items(job), job.first_item, milliseconds_now() + kMillisecondsAtOnce, 0};

  run_on_team(job.team, Shared::work, &shared, shared.items - shared.next);
  return shared.failures ? kOutOfMemory : shared.next < shared.items ? shared.next : kDone;
}
