// All that the kernel asks of the operating system.
#pragma once

#include <pthread.h>
#include <stdlib.h>
#include <time.h>

#include "vector.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

struct Team {
  // GOMP_parallel of the OpenMP runtime that torch has loaded: a pool of our own would compete
  // with torch's spinning threads. Null where there is none, or after a fork.
  void (*run_on_pool)(void (*)(void*), void*, unsigned, unsigned);
  i64 threads;
};

// Aligned to a cache line, or null.
inline void* allocate(i64 bytes) {
  void* buffer = nullptr;
  return posix_memalign(&buffer, 64, bytes) ? nullptr : buffer;
}

inline void release(void* buffer) { free(buffer); }

inline i64 milliseconds_now() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return i64{now.tv_sec} * 1000 + now.tv_nsec / 1000000;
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

// Calls work(argument) on this thread and on others, at most `useful` of which will find work.
inline void run_on_team(const Team& team, void (*work)(void*), void* argument, i64 useful) {
  if (team.threads > 1 && useful > 1 && team.run_on_pool) {
    team.run_on_pool(work, argument, team.threads, 0);  // a smaller team would end threads
    return;
  }
  struct Call {
    void (*work)(void*);
    void* argument;
  } call{work, argument};
  const auto body = [](void* self) -> void* {
    const Call& call = *static_cast<Call*>(self);
    return call.work(call.argument), nullptr;
  };
  run_on_new_threads(body, &call, smaller(team.threads, useful));
}
