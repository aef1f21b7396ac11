// Plain reference matrices for the tests of matmul.h, linalg.h and fft.h.
#ifndef JAXTRANS_TESTS_MATRIX_H
#define JAXTRANS_TESTS_MATRIX_H

#include <algorithm>
#include <cmath>
#include <complex>
#include <cstdio>
#include <limits>
#include <vector>

#include "expect.h"
#include "jaxtrans/blas.h"
#include "jaxtrans/complex.h"

namespace reference {

using jt::Index;
using Exact = std::complex<double>;

inline void expect(bool holds, const char* what, Index m, Index n, Index variant = 0) {
  if (!holds && ++failed_expectations <= 20) std::printf("FAILED %s: %td x %td, variant %td\n", what, m, n, variant);
}

template <class T>
inline constexpr double epsilon = std::numeric_limits<jt::RealOf<T>>::epsilon();

inline Exact exact(double x) { return x; }

template <class R>
Exact exact(jt::Complex<R> x) {
  return {x.re, x.im};
}

template <class T>
T narrow(Exact x) {
  using R = jt::RealOf<T>;
  if constexpr (jt::Element<T>::is_complex) return {static_cast<R>(x.real()), static_cast<R>(x.imag())};
  else return static_cast<R>(x.real());
}

// Seeded, in [-1, 1).
inline double uniform() {
  static uint64_t state = 1;
  state = state * 6364136223846793005u + 1442695040888963407u;
  return std::ldexp(static_cast<double>(state >> 11), -52) - 1;
}

template <class T>
std::vector<T> random(Index count, double scale = 1) {
  std::vector<T> values(count);
  for (T& value : values) value = narrow<T>(scale * Exact{uniform(), uniform()});
  return values;
}

struct Matrix {
  Index rows, columns;
  std::vector<Exact> values;

  template <class Function>
  static Matrix of(Index rows, Index columns, Function element) {
    Matrix matrix = {rows, columns, std::vector<Exact>(rows * columns)};
    for (Index i = 0; i < rows * columns; ++i) matrix.values[i] = element(i / columns, i % columns);
    return matrix;
  }

  template <class T>
  static Matrix from(Index rows, Index columns, const std::vector<T>& stored) {
    return of(rows, columns, [&](Index i, Index j) { return exact(stored[i * columns + j]); });
  }

  static Matrix identity(Index n) {
    return of(n, n, [](Index i, Index j) { return i == j ? 1.0 : 0.0; });
  }

  template <class T>
  std::vector<T> stored() const {
    std::vector<T> result(values.size());
    std::transform(values.begin(), values.end(), result.begin(), narrow<T>);
    return result;
  }

  Exact operator()(Index i, Index j) const { return values[i * columns + j]; }

  Matrix adjoint() const {
    return of(columns, rows, [&](Index i, Index j) { return std::conj((*this)(j, i)); });
  }

  Matrix operator*(const Matrix& right) const {
    return of(rows, right.columns, [&](Index i, Index j) {
      Exact sum = 0;
      for (Index l = 0; l < columns; ++l) sum += (*this)(i, l) * right(l, j);
      return sum;
    });
  }

  // False if there is a NaN.
  bool is_near(const Matrix& other, double tolerance) const {
    const auto near = [&](Exact x, Exact y) { return std::abs(x - y) <= tolerance; };
    return std::equal(values.begin(), values.end(), other.values.begin(), other.values.end(), near);
  }
};

// Scratch of the documented size, full of NaN, and followed by elements that must stay untouched.
template <class T>
class Scratch {
 public:
  explicit Scratch(Index size) : size_(size), values_(size, narrow<T>({NAN, NAN})) {
    values_.resize(size + 256, narrow<T>(7));
  }

  ~Scratch() {
    const auto is_intact = [](T value) { return exact(value) == 7.0; };
    expect(std::all_of(values_.begin() + size_, values_.end(), is_intact), "scratch size", size_, 1);
  }

  void* data() { return values_.data(); }

 private:
  Index size_;
  std::vector<T> values_;
};

}  // namespace reference

#endif
