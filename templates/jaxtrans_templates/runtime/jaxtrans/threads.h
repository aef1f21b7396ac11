// Parallel loops.
#ifndef JAXTRANS_THREADS_H
#define JAXTRANS_THREADS_H

#include "jaxtrans/config.h"
#include "jaxtrans/pool.h"

namespace jt {
namespace threads {

// Whether a loop that starts now would get helpers.
inline bool are_free() { return count() > 1 && runner(nullptr); }

// It stays a call, since the next loop may put other types in the same scratch.
template <class Piece>
JT_NOINLINE void run(const void* piece, Index first, Index end, void* scratch) noexcept {
  (*static_cast<const Piece*>(piece))(first, end, scratch);
}

// A loop and its caller's stop flag. The pool cannot pass the flag on, as it may live in another library.
struct Watched {
  const Loop* loop;
  volatile int* flag;

  static void run(const void* self, Index first, Index end, void* scratch) noexcept {
    const Watched& watched = *static_cast<const Watched*>(self);
    volatile int* const own = watched_flag();
    jaxtrans_watch(watched.flag);
    watched.loop->run(watched.loop->body, first, end, scratch);
    jaxtrans_watch(own);
  }
};

// Runs a loop on the pool's threads, or returns false if they are not free.
inline JT_NOINLINE bool run_on_pool(const Loop& loop) {
  const Watched watched = {&loop, watched_flag()};
  const Loop shared = {Watched::run, &watched, loop.start, loop.stop, loop.multiple, loop.scratch, float_mode()};
  return are_free() && runner(&shared);
}

// `piece(first, end, scratch)` runs some of the iterations.
template <class Piece>
inline void share(Index start, Index stop, bool is_large, Index multiple, Scratch scratch, const Piece& piece) {
  const Loop loop = {run<Piece>, &piece, start, stop, multiple, scratch, 0};
  if (!is_large || stop - start < 2 || count() == 1 || !run_on_pool(loop)) {
    run<Piece>(&piece, start, stop, scratch.memory);
  }
}

// The copy of `body` lets what it has captured stay in registers.
template <class Body, class... T>
JT_NOINLINE void in_lanes(const Body& original, Index first, Index end, T* JT_RESTRICT... outputs) {
  const Body body = original;
  JT_SIMD
  for (Index i = first; i < end; ++i) body(i, outputs...);
}

}  // namespace threads

// The iterations of a loop. It stays on one thread unless it `is_large`.
struct Range {
  Index start, stop;
  bool is_large;

  // Symbolic sizes have 64 bits on every processor.
  Range(int64_t start, int64_t stop, bool is_large = true)
      : start(Index(start)), stop(Index(stop)), is_large(is_large) {}
};

// If not, a loop leaves the threads to the loops and products inside it.
inline bool shares_evenly(int64_t iterations) {
  return iterations >= 4 * thread_count() || iterations % thread_count() == 0;
}

// Calls `body(i)` for each i, in any order and on any thread.
template <class Body>
inline void parallel_for(Range range, const Body& original) {
  threads::share(range.start, range.stop, range.is_large, 1, {}, [&](Index first, Index end, void*) {
    const Body body = original;
    for (Index i = first; i < end; ++i) body(i);
  });
}

// The same for `body(i, memory)`, where the memory is the thread's own.
template <class Body>
inline void parallel_for(Range range, Scratch scratch, const Body& original) {
  threads::share(range.start, range.stop, range.is_large, 1, scratch, [&](Index first, Index end, void* memory) {
    const Body body = original;
    for (Index i = first; i < end; ++i) body(i, memory);
  });
}

// The same in vector lanes, for `body(i, outputs...)`. g++ overlaps iterations only if it knows that nothing else
// points into the outputs, and it believes that of parameters alone. Pieces are whole vectors, so each element is
// rounded in the same way on any number of threads.
template <class Body, class... T>
inline void parallel_simd(Range range, const Body& body, T*... outputs) {
  const Index multiple = range.stop - range.start < 1024 ? 16 : 64;
  threads::share(range.start, range.stop, range.is_large, multiple, {},
                 [&](Index first, Index end, void*) { threads::in_lanes(body, first, end, outputs...); });
}

}  // namespace jt

#endif  // JAXTRANS_THREADS_H
