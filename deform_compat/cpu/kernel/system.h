// All that the kernel asks of the operating system.
#pragma once

#include <stdlib.h>

#include "vector.h"

#ifdef _WIN32

#include <malloc.h>
#include <process.h>

#define EXPORT extern "C" __declspec(dllexport)

// Declared here, since windows.h makes macros of such names as near, far and small.
extern "C" {
__declspec(dllimport) unsigned long long GetTickCount64();
__declspec(dllimport) unsigned long WaitForSingleObject(void* handle, unsigned long milliseconds);
__declspec(dllimport) int CloseHandle(void* handle);
}

// Aligned to a cache line, or null.
inline void* allocate(i64 bytes) { return _aligned_malloc(bytes, 64); }
inline void release(void* buffer) { _aligned_free(buffer); }
inline i64 milliseconds_now() { return GetTickCount64(); }

using Thread = uintptr_t;

template <class Task>
bool start_thread(Thread& thread, Task* task) {
  const auto body = [](void* task) -> unsigned { return static_cast<Task*>(task)->run(), 0; };
  return (thread = _beginthreadex(nullptr, 0, body, task, 0, nullptr));
}

inline void join_thread(Thread thread) {
  constexpr unsigned long kForever = 0xFFFFFFFF;
  WaitForSingleObject(reinterpret_cast<void*>(thread), kForever);
  CloseHandle(reinterpret_cast<void*>(thread));
}

#else

#include <pthread.h>
#include <time.h>

#define EXPORT extern "C" __attribute__((visibility("default")))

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

using Thread = pthread_t;

template <class Task>
bool start_thread(Thread& thread, Task* task) {
  const auto body = [](void* task) -> void* { return static_cast<Task*>(task)->run(), nullptr; };
  return pthread_create(&thread, nullptr, body, task) == 0;
}

inline void join_thread(Thread thread) { pthread_join(thread, nullptr); }

#endif

#if defined(__linux__) && defined(__x86_64__)

#include <sys/syscall.h>
#include <unistd.h>

// Linux wants to be asked, once for the process, as torch asks before its own bfloat16 products.
inline bool system_grants_amx() {
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

#else

inline bool system_grants_amx() { return false; }

#endif

EXPORT i64 source_digest() { return SOURCE_DIGEST; }  // of builds.py, given on the command line

struct Team {
  // The entry of the OpenMP runtime that torch has loaded: a pool of our own would compete with
  // torch's spinning threads. Null where there is none, or after a fork.
  void* run_on_pool;
  i64 threads;
};

// Runs on the first `places` threads that come.
struct TeamTask {
  void (*work)(void*);
  void* argument;
  i64 places;

  void run() {
    if (__atomic_fetch_sub(&places, 1, __ATOMIC_RELAXED) > 0) work(argument);
  }
};

#ifdef __linux__

// The entry is GOMP_parallel. Asking for fewer threads than torch does would end the others.
inline void run_on_pool(const Team& team, TeamTask* task) {
  using Entry = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
  const auto body = [](void* task) { static_cast<TeamTask*>(task)->run(); };
  reinterpret_cast<Entry>(team.run_on_pool)(body, task, team.threads, 0);
}

#else

// The entry is __kmpc_fork_call of LLVM's or Intel's runtime. The team has torch's size.
inline void run_on_pool(const Team& team, TeamTask* task) {
  struct Location {
    int32_t reserved, flags, unused[2];
    const char* source;
  };
  static const Location kUnknown{0, 2, {0, 22}, ";unknown;unknown;0;0;;"};  // as Clang writes it
  using Body = void (*)(int32_t*, int32_t*, TeamTask*);
  using Entry = void (*)(const Location*, int32_t arguments, Body, ...);
  const Body body = [](int32_t*, int32_t*, TeamTask* task) { task->run(); };
  reinterpret_cast<Entry>(team.run_on_pool)(&kUnknown, 1, body, task);
}

#endif

inline void run_on_new_threads(TeamTask* task, i64 threads) {
  Thread helper;
  if (threads > 1 && start_thread(helper, task)) {
    run_on_new_threads(task, threads - 1);
    join_thread(helper);
  } else {
    task->run();
  }
}

// Calls work(argument) on this thread and on others, at most `useful` of which will find work.
inline void run_on_team(const Team& team, void (*work)(void*), void* argument, i64 useful) {
  const i64 threads = larger(smaller(team.threads, useful), 1);
  TeamTask task{work, argument, threads};
  if (threads > 1 && team.run_on_pool) {
    run_on_pool(team, &task);
  } else {
    run_on_new_threads(&task, threads);
  }
}
