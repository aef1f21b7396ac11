// What the pool of threads asks of the operating system. Threads are POSIX's, because std::thread can neither set the
// size of a stack nor fail without an exception, and would make C and Fortran callers link the C++ library.
#ifndef JAXTRANS_SYSTEM_H
#define JAXTRANS_SYSTEM_H

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#ifdef __linux__
#include <unistd.h>
#else
#include <thread>
#endif

#include "jaxtrans/config.h"

namespace jt {
namespace os {

inline int64_t nanoseconds() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return int64_t(time.tv_sec) * 1000000000 + time.tv_nsec;
}

#ifdef __linux__

// The integers that a file starts with. Those that are missing are 0.
struct Numbers {
  long first = 0, second = 0;

  Numbers(const char* folder, const char* name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    if (FILE* const file = fopen(path, "r")) {
      if (fscanf(file, "%ld %ld", &first, &second) < 1) first = 0;
      fclose(file);
    }
  }
};

// The cores that this process may run on, or fewer if its container has a quota.
inline int available_cores(const char* cgroup = "/sys/fs/cgroup") {
  cpu_set_t allowed;
  const long cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed)
                                                                         : sysconf(_SC_NPROCESSORS_ONLN);
  const Numbers version_2(cgroup, "cpu.max");
  const long quota = version_2.second ? version_2.first : Numbers(cgroup, "cpu/cpu.cfs_quota_us").first;
  const long period = version_2.second ? version_2.second : Numbers(cgroup, "cpu/cpu.cfs_period_us").first;
  const long paid_for = quota > 0 && period > 0 ? (quota + period - 1) / period : cores;
  return int(paid_for < cores ? paid_for : cores);
}

#else

inline int available_cores() { return int(std::thread::hardware_concurrency()); }

#endif

// OMP_NUM_THREADS, which batch systems and numerical libraries share, or else the cores.
inline int default_thread_count() {
  const char* const setting = getenv("OMP_NUM_THREADS");
  const int chosen = setting ? atoi(setting) : 0;
  return chosen > 0 ? chosen : available_cores();
}

// False if the system has no thread to give.
inline bool start_thread(pthread_t* thread, void* (*run)(void*), void* argument) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 8 << 20);
#ifndef _WIN32
  // Signals are for the host's own threads.
  sigset_t all, own;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &own);
#endif
  const bool is_started = pthread_create(thread, &attributes, run, argument) == 0;
#ifndef _WIN32
  pthread_sigmask(SIG_SETMASK, &own, nullptr);
#endif
  pthread_attr_destroy(&attributes);
  return is_started;
}

inline void in_forked_child([[maybe_unused]] void (*handler)()) {
#ifndef _WIN32
  pthread_atfork(nullptr, nullptr, handler);
#endif
}

// A block on the heap that starts at a cache line.
class Memory {
 public:
  Memory() = default;
  Memory(const Memory&) = delete;
  ~Memory() { free(block_); }

  void* data() const { return reinterpret_cast<void*>((reinterpret_cast<uintptr_t>(block_) + line - 1) / line * line); }

  // False if the heap is full. What the block held is lost when it grows.
  bool reserve(Index bytes) {
    if (bytes <= bytes_) return true;
    free(block_);
    block_ = malloc(size_t(bytes) + line);
    bytes_ = block_ ? bytes : 0;
    return block_ != nullptr;
  }

 private:
  static constexpr size_t line = 64;
  void* block_ = nullptr;
  Index bytes_ = 0;
};

}  // namespace os
}  // namespace jt

#endif  // JAXTRANS_SYSTEM_H
