// All that the kernel asks of the operating system, the processor and torch's OpenMP runtime.
#pragma once

#include <stdlib.h>

#include "basics.h"

#ifdef _WIN32

#include <malloc.h>
#include <process.h>

#define EXPORT extern "C" __declspec(dllexport)

// These are declared here, since windows.h makes macros of such names as near, far and small.
extern "C" {
__declspec(dllimport) unsigned long long GetTickCount64();
__declspec(dllimport) unsigned long WaitForSingleObject(void* handle, unsigned long milliseconds);
__declspec(dllimport) int CloseHandle(void* handle);
}

// The buffer begins on a cache line. Null means that there is no memory.
inline void* allocate(i64 bytes) { return _aligned_malloc(bytes, kLineBytes); }
inline void release(void* buffer) { _aligned_free(buffer); }
inline i64 milliseconds_now() { return GetTickCount64(); }

using Thread = uintptr_t;

template <class Task>
bool start_thread(Thread& thread, Task* task) {
  const auto body = [](void* task) -> unsigned {
    static_cast<Task*>(task)->run();
    return 0;
  };
  thread = _beginthreadex(nullptr, 0, body, task, 0, nullptr);
  return thread != 0;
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

// The buffer begins on a cache line. Null means that there is no memory.
inline void* allocate(i64 bytes) {
  void* buffer = nullptr;
  return posix_memalign(&buffer, kLineBytes, bytes) == 0 ? buffer : nullptr;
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
  const auto body = [](void* task) -> void* {
    static_cast<Task*>(task)->run();
    return nullptr;
  };
  return pthread_create(&thread, nullptr, body, task) == 0;
}

inline void join_thread(Thread thread) { pthread_join(thread, nullptr); }

#endif

#if defined(__linux__) && defined(__x86_64__)

#include <sys/syscall.h>
#include <unistd.h>

// A process must ask Linux before it uses AMX. torch does the same for its own products.
inline bool system_grants_amx() {
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

#else

inline bool system_grants_amx() { return false; }

#endif

struct CpuidAnswer {
  uint32_t eax, ebx, ecx, edx;
};

// Only the AVX-512 build has a use for the answer, and the others get zeros. Asking is slow in a
// virtual machine.
inline CpuidAnswer cpuid(uint32_t leaf, uint32_t subleaf) {
  CpuidAnswer answer{};
#if defined(__AVX512F__)
  asm("cpuid"
      : "=a"(answer.eax), "=b"(answer.ebx), "=c"(answer.ecx), "=d"(answer.edx)
      : "a"(leaf), "c"(subleaf));
#endif
  return answer;
}

// The threads that a stage may use.
struct Team {
  // The function that starts work on torch's OpenMP pool. A pool of our own would compete with
  // torch's spinning threads. This is null where there is no pool, and after a fork.
  void* pool_entry;
  i64 threads;
};

// The first `places` threads that call run() do the work, and the others return at once.
struct TeamTask {
  void (*work)(void*);
  void* argument;
  i64 places;

  void run() {
    if (__atomic_fetch_sub(&places, 1, __ATOMIC_RELAXED) > 0) work(argument);
  }
};

#ifdef __linux__

// The entry is GOMP_parallel. It gets the whole team even for a small task, since the runtime would
// end the threads that are not asked for.
inline void run_on_pool(const Team& team, TeamTask* task) {
  using Entry = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
  const auto body = [](void* task) { static_cast<TeamTask*>(task)->run(); };
  reinterpret_cast<Entry>(team.pool_entry)(body, task, team.threads, 0);
}

#else

// The entry is __kmpc_fork_call of LLVM's or Intel's runtime. The team has torch's size.
inline void run_on_pool(const Team& team, TeamTask* task) {
  struct Location {
    int32_t reserved, flags, unused[2];
    const char* source;
  };
  // This is what Clang passes for a parallel region whose place in the source is unknown.
  static const Location kUnknown{0, 2, {0, 22}, ";unknown;unknown;0;0;;"};
  using Body = void (*)(int32_t*, int32_t*, TeamTask*);
  using Entry = void (*)(const Location*, int32_t arguments, Body, ...);
  const Body body = [](int32_t*, int32_t*, TeamTask* task) { task->run(); };
  reinterpret_cast<Entry>(team.pool_entry)(&kUnknown, 1, body, task);
}

#endif

// The recursion keeps each thread's handle on the stack. If a thread does not start, the others do
// its share.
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
  if (threads > 1 && team.pool_entry) {
    run_on_pool(team, &task);
  } else {
    run_on_new_threads(&task, threads);
  }
}
