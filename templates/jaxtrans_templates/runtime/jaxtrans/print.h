// jax.debug.print. Numbers get the fewest digits that identify them, and arrays NumPy's brackets.
#ifndef JAXTRANS_PRINT_H
#define JAXTRANS_PRINT_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "jaxtrans/complex.h"
#include "jaxtrans/config.h"

namespace jt {

inline void print_text(const char* text) { fputs(text, stdout); }

inline void print_line(const char* text) {
  puts(text);
  fflush(stdout);
}

inline void print_value(bool x) { print_text(x ? "True" : "False"); }

inline void print_value(double x) {
  if (x != x) return print_text("nan");
  char text[48];
  int digits = 0;
  do snprintf(text, sizeof text, "%.*e", digits, x);
  while (strtod(text, nullptr) != x && ++digits < 17);
  const char* const mark = strchr(text, 'e');
  const int exponent = mark ? atoi(mark + 1) : 16;
  if (exponent < -4 || exponent >= 16) return print_text(text);
  printf("%.*f", max(digits - exponent, 1), x);
}

inline void print_value(float x) {
  char text[48];
  int digits = 0;
  do snprintf(text, sizeof text, "%.*e", digits, double(x));
  while (strtof(text, nullptr) != x && ++digits < 9);
  print_value(strtod(text, nullptr));
}

template <class T>
void print_value(Complex<T> z) {
  print_text("(");
  print_value(z.re);
  print_text(copysign(T(1), z.im) < 0 ? "" : "+");
  print_value(z.im);
  print_text("j)");
}

template <class T>
void print_value(T x) {
  if constexpr (detail::is_class<T>) print_value(float(x));
  else if constexpr (detail::is_signed<T>) printf("%lld", static_cast<long long>(x));
  else printf("%llu", static_cast<unsigned long long>(x));
}

// Returns the end of what it printed.
template <class T, int Rank>
const T* print_array(const T* x, const int64_t (&shape)[Rank], int axis = 0) {
  print_text("[");
  for (int64_t i = 0; i < shape[axis]; ++i) {
    for (int inner = axis + 1; i > 0 && inner < Rank; ++inner) print_text("\n");
    if (i > 0) printf("%*s", axis + 1 < Rank ? axis + 1 : 1, "");
    if (axis + 1 < Rank) x = print_array(x, shape, axis + 1);
    else print_value(*x++);
  }
  print_text("]");
  return x;
}

}  // namespace jt

#endif  // JAXTRANS_PRINT_H
