// Basic types, and the state of a thread.
#ifndef JAXTRANS_CONFIG_H
#define JAXTRANS_CONFIG_H

#include "jaxtrans/compiler.h"

namespace jt {

using Index = ptrdiff_t;

template <class T>
inline constexpr T inf = static_cast<T>(JT_INFINITY);

template <class T>
inline constexpr T nan = static_cast<T>(JT_NAN);

// A caller in Python sets its flag to 1 at Ctrl-C. Every while loop then ends, and sets it to 2: the results are void.
#if defined(JAXTRANS_INTERRUPTIBLE) && !JT_GPU
inline thread_local volatile int* stop_flag = nullptr;
extern "C" inline JT_EXPORTED void jaxtrans_watch(volatile int* flag) { stop_flag = flag; }
inline volatile int* watched_flag() { return stop_flag; }
JT_INLINE bool interrupted() {
  if (JT_LIKELY(!stop_flag || !*stop_flag)) return false;
  *stop_flag = 2;
  return true;
}
#else
inline void jaxtrans_watch(volatile int*) {}
inline volatile int* watched_flag() { return nullptr; }
constexpr JT_INLINE bool interrupted() { return false; }
#endif

// Gives this thread a mode until the end of the scope.
class FloatMode {
 public:
  explicit FloatMode(uint64_t mode) : own_(float_mode()), differs_(mode != own_) {
    if (differs_) set_float_mode(mode);
  }
  FloatMode(const FloatMode&) = delete;
  ~FloatMode() {
    if (differs_) set_float_mode(own_);
  }

 private:
  const uint64_t own_;
  const bool differs_;
};

// Until the end of the scope, this thread rounds to nearest and keeps subnormals, whatever XLA or a library has set.
struct DefaultFloatMode : FloatMode {
  DefaultFloatMode() : FloatMode(0) {}
};

}  // namespace jt

#endif  // JAXTRANS_CONFIG_H
