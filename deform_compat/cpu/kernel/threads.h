// Shares a stage's items among threads. README.h defines the words.
#pragma once

#include "system.h"

// One worker's buffers, which are freed together.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    while (count_ > 0) release(buffers_[--count_]);
  }

  // The values are not initialised. Without memory this gives null, and failed() becomes true.
  template <class T>
  T* take(i64 length) {
    void* buffer = count_ == kMostBuffers ? nullptr : allocate(larger(length, 1) * sizeof(T));
    if (!buffer) {
      failed_ = true;
      return nullptr;
    }
    buffers_[count_++] = buffer;
    return static_cast<T*>(buffer);
  }

  bool failed() const { return failed_; }

 private:
  static constexpr int kMostBuffers = 24;
  void* buffers_[kMostBuffers];
  int count_ = 0;
  bool failed_ = false;
};

// Python sees Ctrl-C only between two calls, so a stage pauses after this time.
constexpr i64 kMillisecondsAtOnce = 250;

// What the threads of one stage share. A Worker has
//   static i64 items(job), which counts the items;
//   a constructor (job, scratch), which must not use its buffers if the scratch has failed;
//   void run(item).
template <class Worker, class Job>
struct ItemQueue {
  const Job& job;
  i64 items;
  i64 next_item;
  i64 deadline;
  i64 failures;

  i64 take_item() { return __atomic_fetch_add(&next_item, 1, __ATOMIC_RELAXED); }

  // Each thread runs this. It finishes every item that it takes.
  static void work(void* argument) {
    ItemQueue& queue = *static_cast<ItemQueue*>(argument);
    i64 item = queue.take_item();
    if (item >= queue.items) return;
    Scratch scratch;
    Worker worker(queue.job, scratch);
    if (scratch.failed()) {
      __atomic_fetch_add(&queue.failures, 1, __ATOMIC_RELAXED);
      return;
    }
    do {
      worker.run(item);
      if (milliseconds_now() >= queue.deadline) return;
      item = queue.take_item();
    } while (item < queue.items);
  }
};

constexpr i64 kOutOfMemory = -1;
constexpr i64 kDone = 0;

// Runs the items from job.first_item on. The result is kDone, kOutOfMemory, or after a pause the
// item to go on from.
template <class Worker, class Job>
i64 run_stage(const Job& job) {
  using Queue = ItemQueue<Worker, Job>;
  const i64 items = Worker::items(job);
  const i64 deadline = milliseconds_now() + kMillisecondsAtOnce;
  Queue queue{job, items, /*next_item=*/job.first_item, deadline, /*failures=*/0};
  run_on_team(job.team, Queue::work, &queue, queue.items - queue.next_item);
  if (queue.failures > 0) return kOutOfMemory;
  return queue.next_item < queue.items ? queue.next_item : kDone;
}
