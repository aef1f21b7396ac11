// CasADi passes doubles, matrices by columns, and null for zeros or for a result that it does not want.
#ifndef JAXTRANS_CASADI_H
#define JAXTRANS_CASADI_H

#include <stdio.h>
#include <stdlib.h>

#include "jaxtrans/scalar.h"

namespace jt {

// Whether CasADi's array is already what the function takes.
template <class T>
JT_INLINE bool is_native(const double* array, Index rows, Index columns) {
  return detail::is_same<T, double> && array && (rows == 1 || columns == 1);
}

template <class T>
inline const void* from_casadi(const double* array, Index rows, Index columns, double* room) {
  if (is_native<T>(array, rows, columns)) return array;
  for (Index i = 0; i < rows; ++i) {
    for (Index j = 0; j < columns; ++j) {
      const T value = array ? T(array[j * rows + i]) : T(0);
      JT_BUILTIN(memcpy)(reinterpret_cast<char*>(room) + size_t(i * columns + j) * sizeof(T), &value, sizeof(T));
    }
  }
  return room;
}

template <class T>
JT_INLINE void* room_for(double* result, Index rows, Index columns, double* room) {
  return is_native<T>(result, rows, columns) ? result : room;
}

template <class T>
inline void to_casadi(const void* array, Index rows, Index columns, double* result) {
  for (Index i = 0; result && result != array && i < rows; ++i) {
    for (Index j = 0; j < columns; ++j) result[j * rows + i] = double(static_cast<const T*>(array)[i * columns + j]);
  }
}

JT_INLINE void* aligned_to_16(double* room) { return room + reinterpret_cast<size_t>(room) / sizeof(double) % 2; }

// A caller that declares `int` where the library has `long long` passes places that are misaligned or that overlap, as
// neighbours in a struct of acados's do. It ignores the status, so all that is left is to stop before writing.
template <class Integer>
inline void require_whole_integers(const char* name, Integer* a, Integer* b, Integer* c, Integer* d) {
  const size_t places[] = {size_t(a), size_t(b), size_t(c), size_t(d)};
  bool is_whole = true;
  for (size_t place : places) {
    is_whole &= place % alignof(Integer) == 0;
    for (size_t later : places) is_whole &= later <= place || later - place >= sizeof(Integer);
  }
  if (is_whole) return;
  fprintf(stderr, "%s_work was given narrower integers than it writes. For acados, use the option acados=True.\n",
          name);
  abort();
}

inline int refuse_casadi(const char* name) {
  fprintf(stderr, "%s has the integers of acados. For casadi.external, use the option casadi=True.\n", name);
  return 1;
}

}  // namespace jt

#endif  // JAXTRANS_CASADI_H
