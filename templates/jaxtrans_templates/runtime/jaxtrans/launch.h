// Batches for a GPU, with one item to a thread.
#ifndef JAXTRANS_LAUNCH_H
#define JAXTRANS_LAUNCH_H

#include "jaxtrans/config.h"

#ifdef __HIPCC__
#include <hip/hip_runtime.h>
#define JT_GPU_API(name) hip##name
#else
#define JT_GPU_API(name) cuda##name
#endif

namespace jt {

// Among items that have this many bytes each.
template <class T>
JT_INLINE T* item_of(T* first, int64_t item, int64_t bytes) {
  return static_cast<T*>(static_cast<void*>(static_cast<char*>(static_cast<void*>(first)) + item * bytes));
}

// A workspace's size, such that another may follow it.
constexpr JT_INLINE int64_t aligned(size_t bytes) { return int64_t((bytes + 15) / 16 * 16); }

// An argument of each item, or one that they all share.
template <class T>
class Batch {
 public:
  JT_INLINE Batch(const T* first, bool is_shared = false) : first_(first), is_shared_(is_shared) {}
  // For 16-bit floats and complex numbers, whose parameters are void*.
  template <class Other>
  JT_INLINE Batch(Batch<Other> other) : first_(other.first_), is_shared_(other.is_shared_) {}

  JT_INLINE const T* item(int64_t number, int64_t bytes) const {
    return is_shared_ ? first_ : item_of(const_cast<T*>(first_), number, bytes);
  }

 private:
  template <class>
  friend class Batch;

  const T* first_;
  bool is_shared_;
};

template <class T>
JT_INLINE Batch<T> for_all(const T* argument) { return {argument, true}; }

#if JT_GPU

using Stream = JT_GPU_API(Stream_t);
using LaunchStatus = JT_GPU_API(Error_t);
inline constexpr LaunchStatus invalid_launch = JT_GPU_API(ErrorInvalidValue);

template <auto Item, int Threads, class... Arguments>
__global__ void __launch_bounds__(Threads) each_item(int64_t count, Arguments... arguments) {
  const int64_t item = int64_t(blockIdx.x) * Threads + threadIdx.x;
  if (item < count) Item(item, arguments...);
}

template <auto Item, int Threads, class... Arguments>
LaunchStatus launch(int64_t count, Stream stream, Arguments... arguments) {
  if (count < 0 || count > int64_t(INT32_MAX) * Threads) return invalid_launch;
  if (count == 0) return JT_GPU_API(Success);
  each_item<Item, Threads><<<unsigned((count + Threads - 1) / Threads), Threads, 0, stream>>>(count, arguments...);
  return JT_GPU_API(GetLastError)();
}

#endif

}  // namespace jt

#undef JT_GPU_API

#endif  // JAXTRANS_LAUNCH_H
