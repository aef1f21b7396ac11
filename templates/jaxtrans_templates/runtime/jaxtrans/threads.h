// Parallel loops. OpenMP says how many threads they may have; without it, they have one.
#ifndef JAXTRANS_THREADS_H
#define JAXTRANS_THREADS_H

#include "jaxtrans/config.h"
#include "jaxtrans/pool.h"

namespace jt {
namespace threads {

// Whether a loop that starts now would get helpers.
inline bool are_free() {
#ifdef _OPENMP
  if (omp_in_parallel()) return false;
#endif
  return thread_count() > 1 && runner(nullptr);
}

// It stays a call, since the next loop may put other types in the same scratch.
template <class Piece>
JT_NOINLINE void run(const void* piece, Index first, Index end, void* scratch) noexcept {
  (*static_cast<const Piece*>(piece))(first, end, scratch);
}

// `piece(first, end, scratch)` runs some of the iterations.
template <class Piece>
inline void share(Index start, Index stop, bool is_large, Index multiple, Scratch scratch, const Piece& piece) {
  const Loop loop = {run<Piece>, &piece, start, stop, multiple, scratch, ThreadState::now(), thread_count()};
  if (!is_large || stop - start < 2 || !are_free() || !runner(&loop)) run<Piece>(&piece, start, stop, scratch.memory);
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
  bool is_large = true;
};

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

// The same in vector lanes, for `body(i, outputs...)`. g++ overlaps iterations only if it knows that nothing else points
// into the outputs, and it believes that of parameters alone. Pieces are whole vectors, so each element is rounded in
// the same way on any number of threads.
template <class Body, class... T>
inline void parallel_simd(Range range, const Body& body, T*... outputs) {
  const Index multiple = range.stop - range.start < 1024 ? 16 : 64;
  threads::share(range.start, range.stop, range.is_large, multiple, {},
                 [&](Index first, Index end, void*) { threads::in_lanes(body, first, end, outputs...); });
}

}  // namespace jt

#endif  // JAXTRANS_THREADS_H
