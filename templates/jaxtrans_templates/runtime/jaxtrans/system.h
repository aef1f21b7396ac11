// All that is particular to an operating system: what the pool of threads asks of it. Threads are POSIX's where there
// are any, because std::thread cannot set the size of a stack, and makes C and Fortran callers link the C++ library.
#ifndef JAXTRANS_SYSTEM_H
#define JAXTRANS_SYSTEM_H

#include <stdio.h>
#include <stdlib.h>

#include "jaxtrans/config.h"

#if JT_GNU && __has_include(<pthread.h>)
#define JT_POSIX 1
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>
#else
#define JT_POSIX 0
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#endif

namespace jt {
namespace os {

#if JT_POSIX && defined(__linux__)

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

#elif JT_POSIX && defined(_WIN32)
inline int available_cores() { return pthread_num_processors_np(); }
#elif JT_POSIX
inline int available_cores() { return int(sysconf(_SC_NPROCESSORS_ONLN)); }
#else
inline int available_cores() { return int(std::thread::hardware_concurrency()); }
#endif

// OMP_NUM_THREADS, which batch systems and numerical libraries share, or else the cores.
inline int default_thread_count() {
  const char* const setting = getenv("OMP_NUM_THREADS");
  const int chosen = setting ? atoi(setting) : 0;
  return chosen > 0 ? chosen : available_cores();
}

#if JT_POSIX

inline int64_t nanoseconds() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return int64_t(time.tv_sec) * 1000000000 + time.tv_nsec;
}

inline void yield() { sched_yield(); }

class Thread {
 public:
  // False if the system has no thread to give.
  bool start(void* (*run)(void*), void* argument) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 8 << 20);
#ifndef _WIN32
    // Signals are for the host's own threads.
    sigset_t all, own;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &own);
#endif
    const bool is_started = pthread_create(&thread_, &attributes, run, argument) == 0;
#ifndef _WIN32
    pthread_sigmask(SIG_SETMASK, &own, nullptr);
#endif
    pthread_attr_destroy(&attributes);
    return is_started;
  }

  void join() { pthread_join(thread_, nullptr); }

 private:
  pthread_t thread_ = {};
};

class Condition {
 public:
  template <class Test>
  void wait_until(Test holds) {
    pthread_mutex_lock(&mutex_);
    while (!holds()) pthread_cond_wait(&changed_, &mutex_);
    pthread_mutex_unlock(&mutex_);
  }

  void wake_all() {
    pthread_mutex_lock(&mutex_);
    pthread_mutex_unlock(&mutex_);
    pthread_cond_broadcast(&changed_);
  }

 private:
  pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t changed_ = PTHREAD_COND_INITIALIZER;
};

#else

inline int64_t nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline void yield() { std::this_thread::yield(); }

// This and the next have no destructor, since helpers may outlive static objects.
class Thread {
 public:
  bool start(void* (*run)(void*), void* argument) {
#ifdef __cpp_exceptions
    try {
      thread_ = new std::thread(run, argument);
    } catch (const std::exception&) {
      return false;
    }
#else
    thread_ = new std::thread(run, argument);
#endif
    return true;
  }

  void join() {
    thread_->join();
    delete thread_;
  }

 private:
  std::thread* thread_ = nullptr;
};

class Condition {
 public:
  template <class Test>
  void wait_until(Test holds) {
    std::unique_lock<std::mutex> lock(shared().mutex);
    shared().changed.wait(lock, holds);
  }

  void wake_all() {
    const std::lock_guard<std::mutex> lock(shared().mutex);
    shared().changed.notify_all();
  }

 private:
  struct Shared {
    std::mutex mutex;
    std::condition_variable changed;
  };

  static Shared& shared() {
    static Shared* const one = new Shared;
    return *one;
  }
};

#endif

inline void in_forked_child([[maybe_unused]] void (*handler)()) {
#if JT_POSIX && !defined(_WIN32)
  pthread_atfork(nullptr, nullptr, handler);
#endif
}

// Windows would run the handler under a lock that a thread needs in order to end. There, helpers end with the process.
inline void before_unloading([[maybe_unused]] void (*handler)()) {
#ifndef _WIN32
  atexit(handler);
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
