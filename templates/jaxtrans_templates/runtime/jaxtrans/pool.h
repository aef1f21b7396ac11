// The threads of parallel loops. The calling thread starts on a loop at once, and helpers take what it has not reached
// yet, so a helper that gets no core holds nobody up. With JAXTRANS_CONNECT_THREADS, whoever loads the library hands
// it the pool of another.
#ifndef JAXTRANS_POOL_H
#define JAXTRANS_POOL_H

#include "jaxtrans/config.h"

// 1 for threads and 0 for none. By default there are threads if the compiler is given -pthread or -fopenmp.
#ifndef JAXTRANS_THREADS
#if defined(_REENTRANT) || defined(_OPENMP) || defined(JAXTRANS_CONNECT_THREADS)
#define JAXTRANS_THREADS 1
#else
#define JAXTRANS_THREADS 0
#endif
#endif

#if JAXTRANS_THREADS && !defined(JAXTRANS_CONNECT_THREADS)
#include <new>

#include "jaxtrans/system.h"
#endif

namespace jt {

// Memory of which each thread of a loop needs its own. This is the caller's, and helpers bring theirs.
struct Scratch {
  void* memory;
  Index bytes;
};

namespace threads {

// Saved programs of earlier releases pass this to the pool too, so its fields must stay as they are.
struct Loop {
  void (*run)(const void* body, Index first, Index end, void* scratch) noexcept;
  const void* body;
  Index start, stop;
  Index multiple;  // Of the iterations in a piece.
  Scratch scratch;
  uint64_t float_mode;
};

// Runs a loop, or returns false if the pool is taken: by the loop around it, or by another caller. Null only asks.
using Runner = bool (*)(const Loop*);

inline constexpr bool are_built_in = JAXTRANS_THREADS;

inline bool refuse(const Loop*) { return false; }

#if defined(JAXTRANS_CONNECT_THREADS)

inline Runner runner = refuse;
inline int connected_count = 1;
inline int count() { return connected_count; }

extern "C" JT_EXPORTED inline void jaxtrans_threads_2(Runner other, int threads) {
  runner = other;
  connected_count = threads;
}

#elif !JAXTRANS_THREADS

inline constexpr Runner runner = refuse;
constexpr int count() { return 1; }
inline void set_count(int) {}

#else

inline constexpr int most_threads = 256;
inline Atomic<int> chosen_count{0};

// Sets the most threads of later loops, the caller's included.
inline void set_count(int threads) { chosen_count = threads < 1 ? 1 : threads < most_threads ? threads : most_threads; }

inline int count() {
  if (chosen_count == 0) set_count(os::default_thread_count());
  return chosen_count;
}

// A place to wait: first awake, since waking a thread takes tens of microseconds, and then asleep.
class Signal {
 public:
  template <class Test>
  void await(Test holds, int64_t nanoseconds_awake) {
    for (int64_t start = 0, waited = 0; waited < nanoseconds_awake;) {
      for (int i = 0; i < 2000; ++i) {
        if (holds()) return;
      }
      if (!start) start = os::nanoseconds();
      waited = os::nanoseconds() - start;
      if (waited > longest_gap) os::yield();
    }
    sleepers_ += 1;
    condition_.wait_until(holds);
    sleepers_ -= 1;
  }

  void notify() {
    if (sleepers_ != 0) condition_.wake_all();
  }

 private:
  // Between two loops of a call. On a busy core, to yield for that long would cost the rest of a time slice.
  static constexpr int64_t longest_gap = 30000;

  os::Condition condition_;
  Atomic<int> sleepers_{0};
};

// Each thread has a share of a loop's pieces, the same from loop to loop so that its cache stays useful. It works from
// the front of its own share, and then from the back of the others'.
class Pool {
 public:
  bool run(const Loop* loop) {
    if (is_taken_ || !loop) return !loop && !is_taken_;
    if (is_taken_.exchange(true)) return false;
    const int threads = hire(count());
    const Index length = loop->stop - loop->start, least = length / (threads * pieces_per_thread) / loop->multiple;
    loop_ = *loop;
    piece_ = (least ? least : 1) * loop->multiple;
    const Index pieces = (length + piece_ - 1) / piece_;
    unfinished_ = int(pieces);
    threads_ = threads;
    scratch_bytes_ = loop->scratch.bytes;
    const uint64_t round = round_ + 1;
    for (int k = 0; k < threads; ++k) {
      members_[k].share = round << 32 | uint64_t(pieces * k / threads) << 16 | uint64_t(pieces * (k + 1) / threads);
    }
    round_ = round;
    started_.notify();
    work(0, threads, round, loop->scratch.memory);
    // Once this thread sleeps, a helper that has lost its core in the middle of a piece gets this one.
    finished_.await([&] { return unfinished_ == 0; }, caller_awake);
    is_taken_ = false;
    return true;
  }

  // Helpers must be gone before their code is unloaded.
  void close() {
    if (is_taken_.exchange(true)) return;
    round_ = closed;
    started_.notify();
    for (int k = 1; k <= helpers_; ++k) members_[k].thread.join();
  }

 private:
  static constexpr int pieces_per_thread = 16;
  static constexpr int64_t caller_awake = 50000, helper_awake = 500000;
  static constexpr uint64_t closed = ~uint64_t(0);

  struct alignas(64) Member {
    Atomic<uint64_t> share{0};  // The round, the first piece that is left, and the end of those.
    os::Thread thread;
  };

  int hire(int threads);
  void help(int number);

  // The piece that this thread now has to run, or -1. Until that is finished, the loop stays the same.
  static Index claim(Atomic<uint64_t>& share, uint64_t round, bool is_own) {
    for (uint64_t seen = share;;) {
      const uint64_t front = seen >> 16 & 0xffff, back = seen & 0xffff, next = is_own ? seen + 0x10000 : seen - 1;
      if (seen >> 32 != (round & 0xffffffff) || front == back) return -1;
      if (share.compare_exchange_weak(seen, next)) {
        return Index(is_own ? front : back - 1);
      }
    }
  }

  void work(int number, int threads, uint64_t round, void* scratch) {
    int done = 0;
    for (int k = 0; k < threads; ++k) {
      for (Index piece; (piece = claim(members_[(number + k) % threads].share, round, k == 0)) >= 0; ++done) {
        const FloatMode mode(loop_.float_mode);
        const Index first = loop_.start + piece * piece_;
        loop_.run(loop_.body, first, loop_.stop - first < piece_ ? loop_.stop : first + piece_, scratch);
      }
    }
    if (done && (unfinished_ -= done) == 0) finished_.notify();
  }

  Member members_[most_threads];
  Loop loop_ = {};
  Index piece_ = 0;
  int helpers_ = 0;
  Atomic<Index> scratch_bytes_{0};
  Atomic<int> threads_{0};
  Atomic<bool> is_taken_{false};
  alignas(64) Atomic<uint64_t> round_{0};
  alignas(64) Atomic<int> unfinished_{0};
  Signal started_, finished_;
};

inline Pool pool;

// Starts the helpers that are missing, and gives the number of threads that there then are for the loop.
inline int Pool::hire(int threads) {
  if (helpers_ + 1 >= threads) return threads;
  if (static bool is_registered = false; !is_registered) {
    is_registered = true;
    os::in_forked_child([] { new (&pool) Pool; });
    os::before_unloading([] { pool.close(); });
  }
  const auto start = [](void* member) -> void* {
    pool.help(int(static_cast<Member*>(member) - pool.members_));
    return nullptr;
  };
  for (; helpers_ + 1 < threads; ++helpers_) {
    Member* const next = &members_[helpers_ + 1];
    if (!next->thread.start(start, next)) break;
  }
  return helpers_ + 1;
}

inline void Pool::help(int number) {
  os::Memory scratch;
  for (uint64_t round = 0; round != closed;) {
    started_.await([&] { return round_ != round; }, helper_awake);
    round = round_;
    // If these are of a later round, then this one has nothing left to claim.
    const int threads = threads_;
    if (number < threads && scratch.reserve(scratch_bytes_)) work(number, threads, round, scratch.data());
  }
}

inline bool runner(const Loop* loop) { return pool.run(loop); }

#endif

}  // namespace threads

// The most threads that a parallel loop can have.
inline int thread_count() { return threads::count(); }

}  // namespace jt

#endif  // JAXTRANS_POOL_H
